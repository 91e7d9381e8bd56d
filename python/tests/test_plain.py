"""Agents set up with `set_model`, their tools and skills, the orchestrator and the shell."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Optional, Union
from unittest.mock import ANY

import pytest

import depute
from depute import (
    Agent,
    LimitReached,
    OrchestratorAgent,
    ProviderError,
    ProviderResponse,
    Tool,
    ToolCall,
    shell,
    tool,
)
from depute.testing import call

DOUBLE = call("double", n=4)
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
NULLABLE = {"anyOf": [{"type": "integer"}, {"type": "null"}]}

pytestmark = pytest.mark.usefixtures("server")


@tool
def double(n: int):
    """Double it."""
    return {"twice": 2 * n}


class Counter(Agent):
    def __init__(self, *tools, model="small", **options):
        self.system_description = "You count."
        self.set_model("openai", model, **options)
        self.add_tools([double, *tools])
        super().__init__()


@pytest.fixture(params=["run", "stream"])
def ask(request):
    """Gets an answer by each of the two entry points."""
    if request.param == "run":
        return Agent.run
    return lambda *arguments, **options: list(Agent.stream(*arguments, **options))[-1]["text"]


def said(request, *roles):
    roles = roles or ("user", "assistant", "tool")
    return [m["content"] for m in request["messages"] if m["role"] in roles]


def names(request):
    return [entry["function"]["name"] for entry in request["tools"]]


def type_in(monkeypatch, *lines):
    left = [*lines, EOFError]

    def read(prompt):
        line = left.pop(0)
        if not isinstance(line, str):
            raise line
        return line

    monkeypatch.setattr("builtins.input", read)


def test_each_turn_sees_the_results_so_far(server, ask):
    server.script(DOUBLE, call("double", n=8), "Sixteen.")
    assert ask(Counter(), "Go.") == "Sixteen."
    results = [said(request, "tool") for request in server.requests]
    assert results == [[], ['{"twice": 8}'], ['{"twice": 8}', '{"twice": 16}']]
    assert [names(request) for request in server.requests] == [["double"]] * 3
    assert {bool(request.get("stream")) for request in server.requests} == {ask is not Agent.run}


@pytest.mark.parametrize("again", [True, False])
def test_inline_set_up_equals_a_subclass(server, again):
    agent = Agent()
    agent.system_description = "You count."
    agent.set_model("openai", "small")
    agent.add_tool(double.handler)
    if again:
        Agent.__init__(agent)
    agent.run("Go.")
    Counter().run("Go.")
    assert server.requests[0] == server.requests[1]
    assert said(server.requests[0], "system", "user") == ["You count.", "Go."]


def test_changes_between_runs_keep_the_conversation(server):
    agent = Counter()
    agent.run("One.")
    agent.system_description = "You sing."
    agent.set_model("openai", "large", api_key="mine", max_tokens=7)
    Agent.__init__(agent)
    agent.run("Two.")
    request = server.requests[1]
    assert (request["model"], request["max_tokens"], names(request)) == ("large", 7, ["double"])
    assert said(request, "system", "user", "assistant") == ["You sing.", "One.", "Done.", "Two."]
    assert [h["Authorization"] for h in server.headers] == ["Bearer test-key", "Bearer mine"]


@pytest.mark.parametrize("provider", ["anthropic", "claude"])
def test_anthropic_is_asked_in_its_own_format(server, monkeypatch, provider):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "other-key")
    agent = Counter()
    agent.set_model(provider, "big", max_tokens=7)
    server.script(400)
    with pytest.raises(ProviderError):
        agent.run("Go.")
    (request,) = server.requests
    assert (request["model"], request["max_tokens"]) == ("big", 7)
    assert request["tools"][0]["input_schema"] == double.parameters
    assert server.headers[0]["x-api-key"] == "other-key"


@pytest.mark.parametrize(("real", "used"), [({}, "filed"), ({"OPENAI_API_KEY": "real"}, "real")])
def test_the_environment_wins_over_dotenv(server, tmp_path, monkeypatch, real, used):
    (tmp_path / ".env").write_text("OPENAI_API_KEY=filed\n")
    monkeypatch.delenv("OPENAI_API_KEY")
    code = "import depute; a = depute.Agent(); a.set_model('openai', 'm'); a.run('Go.')"
    environment = {**os.environ, **real, "PYTHONPATH": os.path.dirname(depute.__path__[0])}
    subprocess.run([sys.executable, "-B", "-c", code], env=environment, check=True, timeout=60)
    assert server.headers[0]["Authorization"] == f"Bearer {used}"


def test_chat_history_has_calls_and_results(server, ask):
    server.script(DOUBLE, "Eight.")
    agent = Counter()
    ask(agent, "Go.")
    use = {"type": "tool_use", "id": "call_2_0", "name": "double", "input": {"n": 4}}
    result = {"tool_use_id": "call_2_0", "content": '{"twice": 8}', "is_error": False}
    assert agent.chat_history == [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [{"type": "tool_result", **result}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Eight."}]},
    ]
    other = Counter()
    other.chat_history = json.loads(json.dumps(agent.chat_history))
    ask(other, "More.")
    assert said(server.requests[-1]) == ["Go.", None, '{"twice": 8}', "Eight.", "More."]
    other.chat_history.clear()
    ask(other, "Afresh.")
    assert said(server.requests[-1]) == ["Afresh."]


@pytest.mark.parametrize(("reply", "error"), [(400, ProviderError), (DOUBLE, LimitReached)])
def test_a_failed_run_leaves_no_call_unanswered(server, ask, reply, error):
    agent = Counter()
    ask(agent, "One.")
    server.script(DOUBLE, reply)
    with pytest.raises(error):
        ask(agent, "Two.", 2)
    assert ask(agent, "Three.") == "Done."
    messages = server.requests[-1]["messages"]
    asked = [entry["id"] for m in messages for entry in m.get("tool_calls", ())]
    assert asked == [m["tool_call_id"] for m in messages if m["role"] == "tool"]
    assert said(server.requests[-1])[:2] == ["One.", "Done."]


def test_overlapping_runs_do_not_see_each_other(server):
    server.otherwise = lambda request: "+".join(said(request))
    agent, prompts = Counter(), [f"user {number}" for number in range(20)]

    async def together():
        return await asyncio.gather(*map(agent.arun, prompts))

    assert asyncio.run(together()) == prompts
    assert agent.run("Later.") == "Later."


@pytest.mark.parametrize(("options", "limit"), [({}, 10), ({"max_iterations": 2}, 2)])
def test_max_iterations(server, ask, options, limit):
    server.script(*[DOUBLE] * (limit - 1))
    assert ask(Counter(), "Go.", **options) == "Done."
    server.otherwise = DOUBLE
    with pytest.raises(LimitReached) as caught:
        ask(Counter(), "Go.", **options)
    assert len(server.requests) == 2 * limit
    assert [(c.name, c.input) for c in caught.value.tool_calls] == [("double", {"n": 4})]


def test_stream_events(server):
    server.script(DOUBLE, "Eight.")
    events = list(Counter().stream("Go."))
    id = events[0]["tool_call"].id
    result = {"id": id, "name": "double", "content": '{"twice": 8}', "is_error": False}
    assert events[:2] == [
        {"type": "tool_call", "tool_call": ToolCall(id, "double", {"n": 4})},
        {"type": "tool_result", **result},
    ]
    assert events[2:] == [
        {"type": "text_delta", "text": "Eigh"},
        {"type": "text_delta", "text": "t."},
        {"type": "done", "text": "Eight."},
    ]


def test_callbacks_come_in_order(server, ask):
    seen = []
    agent = Counter(Tool("note", "Note it.", NUMBER, lambda n: seen.append(n)))
    server.script([call("note", n=1), call("note", n=2)])
    ask(agent, "Go.", on_tool_call=seen.append, on_iteration=lambda *turn: seen.append(turn))
    first, second = (ToolCall(ANY, "note", {"n": n}) for n in (1, 2))
    turns = [ProviderResponse("", [first, second], "tool_use"), ProviderResponse("Done.", [])]
    assert seen == [(1, turns[0]), first, 1, second, 2, (2, turns[1])]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (call("triple", n=1), "triple"),
        (call("invert"), '"n" is a required'),
        (call("invert", n="many"), "integer"),
        (call("invert", n=0), "ZeroDivisionError"),
    ],
)
def test_a_failed_call_goes_back_to_the_model(server, bad, cause):
    server.script(bad)
    events = list(Counter(Tool("invert", "Invert.", NUMBER, lambda n: 1 / n)).stream("Go."))
    assert events[1]["is_error"] is True
    assert cause in events[1]["content"]
    assert events[1]["content"] in said(server.requests[1], "tool")[0]
    assert events[-1] == {"type": "done", "text": "Done."}


def test_async_tools_run(server, ask):
    async def later(n: int):
        await asyncio.sleep(0)
        return [n, None, True]

    server.script(call("later", n=1))
    ask(Counter(later), "Go.")
    assert said(server.requests[1], "tool") == ["[1, null, true]"]


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (str, {"type": "string"}),
        (int, {"type": "integer"}),
        (float, {"type": "number"}),
        (bool, {"type": "boolean"}),
        (dict, {"type": "object"}),
        (list[str], {"type": "array", "items": {"type": "string"}}),
        (Optional[int], NULLABLE),
        (Union[int, None], NULLABLE),
    ],
)
def test_hints_give_the_schema(hint, expected):
    @tool
    def look(value: hint, limit: int = 3):
        """Look it up.

        Parameters are plain values.
        """

    assert (look.name, look.description) == ("look", "Look it up.\n\nParameters are plain values.")
    properties = {"value": expected, "limit": {"type": "integer", "default": 3}}
    assert (look.parameters["properties"], look.parameters["required"]) == (properties, ["value"])


def test_the_decorator_renames_and_leaves_a_callable():
    renamed = tool(name="twice", description="Two of it.")(double.handler)
    assert (renamed.name, renamed.description) == ("twice", "Two of it.")
    assert renamed(2) == renamed.run({"n": 2}) == {"twice": 4}


def test_a_tool_made_by_hand():
    made = Tool(name="echo", description="Echo.", parameters=NUMBER, handler=lambda **given: given)
    assert made.run({"n": 1}) == {"n": 1}
    common = {"name": "echo", "description": "Echo."}
    assert made.to_openai() == {"type": "function", **common, "parameters": NUMBER}
    assert made.to_anthropic() == {**common, "input_schema": NUMBER}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Agent().run("Go."), "model"),
        (lambda: Agent().set_model("opneai", "m"), "openai"),
        (lambda: Counter(max_token=1), "max_tokens"),
        (lambda: Counter(double), "double"),
        (lambda: Counter("text"), "neither a function nor a Tool"),
        (lambda: Counter().run("Go.", max_iterations=0), "max_"),
        (lambda: Counter().load_system_skill("absent.md"), "absent.md"),
        (lambda: double.run({"n": "many"}), "integer"),
        (lambda: OrchestratorAgent().add_agent(Agent(), "blank"), "description"),
        (lambda: OrchestratorAgent().add_agent("text", "name"), "not an agent"),
    ],
)
def test_mistakes(server, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
    assert server.requests == []


def test_skills_are_listed_and_loaded_on_demand(server, tmp_path):
    (tmp_path / "tidy").mkdir()
    files = {"terse.md": "terse", "warm.md": "warm", "tidy/SKILL.md": "tidy"}
    for path, name in files.items():
        (tmp_path / path).write_text(
            f"---\nname: {name}\ndescription: Be: {name}\n---\n\nHow to {name}."
        )
    agent = Counter()
    agent.load_system_skill("terse.md")
    agent.load_system_skills([tmp_path / "warm.md", "tidy"])
    server.script(call("load_skill", name="warm"))
    agent.run("Go.")
    (prompt,) = said(server.requests[0], "system")
    assert prompt.startswith("You count.\n")
    assert prompt.splitlines()[-3:] == [f"- {name}: Be: {name}" for name in files.values()]
    assert "How to" not in prompt
    assert said(server.requests[1], "tool") == ["How to warm."]


@pytest.fixture
def router():
    router = OrchestratorAgent()
    router.set_model("openai", "router")
    router.add_agent(Counter(model="first"), name="maths", description="Sums.")
    router.add_agent(Counter(model="second"), name="tally")
    return router


def test_specialists_are_tools_with_one_task(router):
    with pytest.raises(ValueError, match="maths"):
        router.add_agent(Counter(), "maths")
    offered = [entry["function"] for entry in router.list_tools()]
    described = [(function["name"], function["description"]) for function in offered]
    assert described == [("maths", "Sums."), ("tally", "You count.")]
    for function in offered:
        parameters = function["parameters"]
        assert list(parameters["properties"]) == parameters["required"] == ["task"]


def test_specialists_keep_their_models_and_start_fresh(server, router, ask):
    tasks = [
        call("maths", task="A"),
        "a",
        call("tally", task="B"),
        "b",
        call("maths", task="C"),
        "c",
    ]
    server.script(*tasks)
    assert ask(router, "Go.") == "Done."
    specialists = [(request["model"], said(request)) for request in server.requests[1::2]]
    assert specialists == [("first", ["A"]), ("second", ["B"]), ("first", ["C"])]
    assert said(server.requests[-1], "tool") == ["a", "b", "c"]


def test_events_and_callbacks_are_the_orchestrators_own(server, router):
    server.script(call("maths", task="A"), DOUBLE, "Eight.", "Yes.")
    calls, turns = [], []
    events = list(router.stream("Go.", 5, calls.append, lambda turn, _: turns.append(turn)))
    assert (calls, turns) == ([ToolCall(ANY, "maths", {"task": "A"})], [1, 2])
    result = {"id": calls[0].id, "name": "maths", "content": "Eight.", "is_error": False}
    assert events == [
        {"type": "tool_call", "tool_call": calls[0]},
        {"type": "tool_result", **result},
        {"type": "text_delta", "text": "Yes."},
        {"type": "done", "text": "Yes."},
    ]
    server.script(call("maths", task="A"), DOUBLE)
    nested = [e["name"] for e in router.stream("Go.", nested=True) if e["type"] == "tool_call"]
    assert nested == ["maths", "double"]


@pytest.mark.parametrize("make", [Counter, lambda: Agent("openai:small", tools=[double])])
def test_the_shell_remembers_until_cleared(server, monkeypatch, capsys, make):
    server.script(DOUBLE, "Eight.", "Red\x1b[31m")
    type_in(monkeypatch, "One.", " ", "Two.", "/clear", "Three.", "exit", "Unread.")
    shell(make())
    prompts = [said(request, "user") for request in server.requests]
    assert prompts == [["One."], ["One."], ["One.", "Two."], ["Three."]]
    assert capsys.readouterr().out == 'agent → double {"n": 4}\nEight.\nRed\ufffd[31m\nDone.\n'


def test_the_shell_outlives_errors_and_interrupts(server, monkeypatch, capsys):
    server.script(401)
    type_in(monkeypatch, "One.", KeyboardInterrupt, "Two.")
    shell(Counter())
    error, *rest = capsys.readouterr().out.splitlines()
    assert error.startswith("error: ")
    assert rest[-2:] == ["Cancelled.", "Done."]


@pytest.mark.parametrize(("typed", "ran"), [("y", [1]), ("", []), ("Too risky.", [])])
def test_the_shell_asks_for_approval(server, monkeypatch, typed, ran):
    seen = []
    server.script(call("note", n=1))
    type_in(monkeypatch, "Go.", typed)
    shell(Counter(Tool("note", "Note it.", NUMBER, lambda n: seen.append(n), approval=True)))
    assert seen == ran
    assert ran or typed in said(server.requests[1], "tool")[0]
