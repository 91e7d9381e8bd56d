"""`ManagerAgent` and `SubAgent`."""

import asyncio
import json
import types
from unittest.mock import ANY

import pytest
from support import Server

from depute import ManagerAgent, ProviderError, SubAgent, tool
from depute.testing import call

STAGES = ("planning", "tool_calling", "final_response")
SKIP = {"skip_planning_if_no_tools": True}
FINAL = {"status": "final", "content": "Done."}
DOUBLE, DELEGATE = call("agent_double", n=4), call("agent_poet", task="Rhyme.")
CLOCK = {"enabled": True, "date": "02/29/2024", "time": "01:02:03 PM", "timezone": "Asia/Tokyo"}
YAML = """Prose.
FENCEyaml
description: From YAML
parameters:
  type: object
  properties:
    n: {type: array, items: {type: object, properties: {id: {type: string}}, required: [id]}}
  required: [n]
FENCE
"""
ARGS = "Args:\n    n (int): How many.\n"

pytestmark = pytest.mark.usefixtures("server")


def double(n: int):
    """Double it."""
    return {"twice": 2 * n}


def documented(text):
    def count(n, unit="kg"):
        return n

    count.__doc__ = text
    return count


def schema(*names, required=("n",), description="Given"):
    properties = {name: {"type": "integer"} for name in names}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"description": description, "parameters": parameters}


def poet(**spec):
    return SubAgent({"name": "poet", "description": "Rhymes.", "usf_config": SKIP, **spec})


def team(sub=None, **config):
    manager = ManagerAgent(config)
    manager.add_function_tool(double)
    manager.add_sub_agent(sub or poet())
    return manager


def registered(function, **options):
    manager = ManagerAgent()
    manager.add_function_tool(function, **options)
    return manager.list_tools()[0]["function"]


def run(agent, given="Go.", **options):
    return asyncio.run(agent.run(given, options))


def names(tools):
    return [entry["function"]["name"] for entry in tools]


def system(request):
    return request["messages"][0]["content"]


def said(request, *roles):
    return [m["content"] for m in request["messages"] if m["role"] in (roles or ("user",))]


def sent(server, key):
    return [request.get(key) for request in server.requests]


def test_rounds_run_in_order_and_end_in_an_answer_that_cannot_call(server):
    server.script([DOUBLE, call("agent_double", n=5)], DOUBLE, "Secret plan.", "Eight.")
    assert run(team()) == {"status": "final", "content": "Eight."}
    assert sent(server, "model") == ["usf-mini"] * 4
    assert sent(server, "tool_choice") == [None, None, None, "none"]
    assert said(server.requests[3], "tool") == ['{"twice": 8}', '{"twice": 10}', '{"twice": 8}']


def test_each_stage_has_its_own_settings(server):
    keys = ("model", "api_key", "introduction", "stop")
    config = {s: {**dict.fromkeys(keys, s), "provider": "", "knowledge_cutoff": s} for s in STAGES}
    server.script(DOUBLE, DOUBLE)
    assert run(team(**config)) == FINAL
    order = ["planning", "tool_calling", "planning", "final_response"]
    assert sent(server, "model") == sent(server, "stop") == order
    assert [headers["Authorization"] for headers in server.headers] == [
        f"Bearer {s}" for s in order
    ]
    for stage, request in zip(order, server.requests):
        assert system(request).startswith(f"{stage}\n\nKnowledge cutoff: {stage}\n\n")


def test_the_most_specific_setting_wins_for_one_run(server):
    manager = ManagerAgent({"temperature": 0.1, "final_response": {"temperature": 0.2}})
    run(manager, temperature=0.3, planning={"temperature": 0.4})
    run(manager)
    assert sent(server, "temperature") == [0.4, 0.3, 0.1, 0.2]


def test_further_parameters_reach_only_the_final_response(server):
    extra = dict(max_tokens=9, top_p=0.5, presence_penalty=0.25, frequency_penalty=0.75, seed=3)
    extra.update(logit_bias={"7": -1}, user="ann", response_format={"type": "json_object"})
    server.script("Plan.", "{}")
    run(ManagerAgent({"final_response": extra}))
    assert {key: sent(server, key) for key in extra} == {k: [None, v] for k, v in extra.items()}


@pytest.mark.parametrize("provider", ["openrouter", "openai", "huggingface-inference", "groq"])
def test_a_key_stays_with_its_provider(server, provider):
    with Server() as other:
        stage = {"provider": provider, "base_url": other.url, "model": "m", "api_key": "theirs"}
        run(ManagerAgent({"api_key": "ours", "planning": stage}))
    assert [headers["Authorization"] for headers in other.headers] == ["Bearer theirs"]
    run(ManagerAgent({"api_key": "ours", "planning": {"provider": "openai", "model": "m"}}))
    keys = [headers["Authorization"] for headers in server.headers]
    assert keys == ["Bearer ours", "Bearer test-key", "Bearer ours"]


def test_a_manager_composes_its_prompt_and_ignores_context(server):
    manager = ManagerAgent({"introduction": "I", "knowledge_cutoff": "K", "goal": "G"}, "B")
    run(manager, {"task": "Go.", "context": "Unseen"})
    assert said(server.requests[0]) == ["Go."]
    assert system(server.requests[1]).startswith(
        "I\n\nKnowledge cutoff: K\n\nBackstory: B\n\nGoal: G"
    )
    assert "Unseen" not in json.dumps(server.requests)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("clock", [CLOCK, {**CLOCK, "date": "2024-02-29", "time": "13:02:03"}])
def test_date_time_override(server, clock, enabled):
    run(ManagerAgent(), date_time_override={**clock, "enabled": enabled})
    shown = ["2024-02-29 13:02:03 (Asia/Tokyo)" in system(r) for r in server.requests]
    assert shown == [False, enabled]


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_final_instruction(server, mode):
    run(ManagerAgent(SKIP))
    stage = {"final_instruction_mode": mode, "final_instruction_text": "Be brief."}
    run(ManagerAgent({**SKIP, "final_response": stage}))
    ours, theirs = (system(request).split("\n\n")[:-1] for request in server.requests)
    assert theirs == (ours if mode == "append" else []) + ["Be brief."]


def test_planning_is_skipped_only_on_request_and_without_tools(server):
    plain = ManagerAgent()
    cases = [(plain, SKIP, 1), (plain, {}, 2), (ManagerAgent(SKIP), {}, 1), (team(**SKIP), {}, 2)]
    for agent, options, count in cases:
        server.requests.clear()
        assert run(agent, **options) == FINAL
        assert len(server.requests) == count


def test_debug_logs_a_stage_without_its_key(capfd):
    run(ManagerAgent({"api_key": "hush", "final_response": {"debug": True}}))
    log = capfd.readouterr().err
    assert [json.loads(line)["stage"] for line in log.splitlines()] == ["final_response"] * 2
    assert "hush" not in log


@pytest.mark.parametrize(
    ("memory", "kept"),
    [
        ({}, 0),
        ({"enabled": True}, 10),
        ({"enabled": True, "max_length": 2}, 2),
        ({"enabled": True, "max_length": 2, "auto_trim": False}, 12),
    ],
)
def test_temp_memory(server, memory, kept):
    manager, past = team(temp_memory=memory), []
    server.script(DOUBLE)
    for prompt in "abcdefg":
        run(manager, prompt)
        past += [prompt, "Done."]
    assert said(server.requests[-2], "user", "assistant", "tool") == past[12 - kept : 13]


@pytest.mark.parametrize(
    ("mode", "calls", "runs"),
    [
        ("auto", [DOUBLE, DELEGATE], True),
        ("disable", [DOUBLE], False),
        ("disable", [DELEGATE], False),
        ("agent-only", [DELEGATE], True),
        ("agent-only", [DELEGATE, DOUBLE], False),
        ("tool-only", [DOUBLE], True),
        ("tool-only", [DOUBLE, DELEGATE], False),
    ],
)
def test_modes(server, mode, calls, runs):
    server.script(calls)
    functions = [{"name": c.name, "arguments": json.dumps(c.input)} for c in calls]
    back = [{"id": ANY, "type": "function", "function": f} for f in functions]
    assert run(team(), mode=mode) == (
        FINAL if runs else {"status": "tool_calls", "tool_calls": back}
    )
    assert len(server.requests) == (3 + (DELEGATE in calls) if runs else 1)


@pytest.mark.parametrize("by_messages", [True, False])
def test_the_caller_continues_with_its_own_results(server, by_messages):
    server.script(DOUBLE)
    manager = team(temp_memory={"enabled": True})
    outcome = run(manager, mode="disable")
    id = outcome["tool_calls"][0]["id"]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": None, "tool_calls": outcome["tool_calls"]},
        {"role": "tool", "tool_call_id": id, "content": "99"},
    ]
    going_on = manager.run(messages) if by_messages else outcome.resume({id: 99})
    assert asyncio.run(going_on) == FINAL
    _, prompt, asked, answered = server.requests[1]["messages"]
    assert (prompt, names(asked["tool_calls"])) == (messages[0], ["agent_double"])
    assert answered == {**messages[2], "tool_call_id": asked["tool_calls"][0]["id"]}


@pytest.mark.parametrize(
    ("config", "options", "limit"),
    [({}, {}, 20), ({"max_loops": 3}, {}, 3), ({"max_loops": 3}, {"max_loops": 1}, 1)],
)
def test_max_loops_stops_a_run_that_can_go_on(server, config, options, limit):
    server.script(*[DOUBLE] * (limit + 1))
    outcome = run(team(**config), **options)
    assert (outcome["status"], outcome["reason"]) == ("tool_calls", "max_loops")
    assert names(outcome["tool_calls"]) == ["agent_double"]
    assert len(said(server.requests[-1], "tool")) == limit
    assert asyncio.run(outcome.resume()) == FINAL
    assert said(server.requests[-1], "tool") == ['{"twice": 8}'] * (limit + 1)


def test_a_run_chooses_its_tools(server):
    manager = team()
    outside = {"type": "function", "function": {"name": "outside", **schema("n")}}
    offered = [manager.list_tools()[0], outside]
    server.script(DOUBLE, call("outside", n=1))
    assert names(run(manager, tools=offered)["tool_calls"]) == ["outside"]
    assert said(server.requests[1], "tool") == ['{"twice": 8}']
    run(manager, tools=[], **SKIP)
    run(manager)
    assert sent(server, "tools") == [offered, offered, None] + [manager.list_tools()] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"max_loops": bad}, "1 to 100") for bad in (0, 101, 1.5, True)],
        ({"temprature": 1}, "`temperature`"),
        ({"planning": {"modle": "m"}}, "`model`"),
        ({"provider": "grok"}, "groq"),
        ({"date_time_override": {**CLOCK, "date": "02/30/2024"}}, "02/30/2024"),
        ({"date_time_override": {**CLOCK, "timezone": "Mars/Base"}}, "Mars/Base"),
        ({"final_response": {"final_instruction_mode": "swap"}}, "swap"),
    ],
)
def test_bad_settings(server, settings, message):
    for attempt in (lambda: ManagerAgent(settings), lambda: run(ManagerAgent(), **settings)):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert server.requests == []


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: run(team(), mode="manual"), "manual"),
        (lambda: run(team(), {"context": "No task."}), "task"),
        (lambda: team(temp_memory={"enable": True}), "`enabled`"),
        (lambda: team(temp_memory=True), "temp_memory"),
        (lambda: team(temp_memory={"enabled": True, "max_length": -1}), "max_length"),
        (lambda: team(planning="usf-mini"), "planning"),
        (lambda: team(context_mode="NONE"), "context_mode"),
        (lambda: poet(context_mode="SOME"), "NONE, OPTIONAL or REQUIRED"),
        (lambda: poet(histroy=True), "`history`"),
        (lambda: team(poet(description="")), "description"),
        (lambda: team().add_sub_agent(poet()), "agent_poet"),
        (lambda: team().add_function_tool(double), "agent_double"),
        (lambda: registered(documented(None)), "no explicit schema and no parseable docstring"),
        (lambda: registered(documented(ARGS)), "no explicit schema and no parseable docstring"),
        (lambda: registered(documented("A.\n```yaml\nparameters: [\n```")), "YAML"),
        (lambda: registered(double, schema=schema("n", required=())), "required mismatch"),
        (lambda: registered(double, schema=schema("n", "m"), strict=True), "properties mismatch"),
        (
            lambda: registered(documented(""), schema=schema("n"), strict=True),
            "properties mismatch",
        ),
    ],
)
def test_mistakes(server, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
    assert server.requests == []


def test_provider_errors(server, monkeypatch):
    server.script(401)
    with pytest.raises(ProviderError) as caught:
        run(ManagerAgent())
    assert (caught.value.kind, caught.value.status) == ("auth", 401)
    monkeypatch.delenv("USF_BASE_URL")
    with pytest.raises(ValueError, match="`provider`.*`base_url`.*USF_BASE_URL"):
        ManagerAgent({"model": "other"})


@pytest.mark.parametrize("fence", ["```", "\u02cb" * 3])
def test_schema_precedence(fence):
    function = documented(YAML.replace("FENCE", fence) + ARGS)
    item = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
    written = schema(description="From YAML")
    written["parameters"]["properties"] = {"n": {"type": "array", "items": item}}
    assert registered(function) == {"name": "agent_count", **written}
    decorated = tool(alias="tally", schema=schema("n", description="Decorated"))(function)
    assert registered(decorated) == {"name": "tally", **schema("n", description="Decorated")}
    given = schema("n", "extra")
    assert registered(decorated, alias="mine", schema=given) == {"name": "mine", **given}
    assert registered(tool(function))["name"] == "agent_count"


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("n (int)", {"type": "integer"}),
        ("n (float, optional)", {"type": "number"}),
        ("n (Dict[str, Any])", {"type": "object"}),
        ("n (List[bool])", {"type": "array", "items": {"type": "boolean"}}),
        ("n (Optional[str])", {"type": ["string", "null"]}),
        ("n (int | None)", {"type": ["integer", "null"]}),
        ("n", {}),
    ],
)
def test_google_arguments(entry, expected):
    found = registered(documented(f"Count.\n    Args:\n      {entry}: How many.\n    "))
    assert (found["description"], found["parameters"]["required"]) == ("Count.", ["n"])
    assert found["parameters"]["properties"]["n"] == {**expected, "description": "How many."}


def test_arguments_are_read_when_the_yaml_does_not_parse():
    found = registered(documented(f"Count.\n```yaml\nparameters: [\n```\n{ARGS}"))
    assert found["description"] == "Count."
    assert found["parameters"]["properties"]["n"] == {"type": "integer", "description": "How many."}


def test_batches_and_modules():
    module, manager = types.ModuleType("kit"), ManagerAgent()
    vars(module).update(double=double, tool=tool)
    source = "def a(): 'A.'\ndef _b(): 'B.'\n@tool(alias='sea')\ndef c(): 'C.'\nclass D: 'D.'"
    exec(source, vars(module))
    loose = tool(schema=schema("n"))(documented(""))
    with pytest.raises(ValueError, match="properties mismatch"):
        manager.add_function_tools([double, loose], strict=True)
    manager.add_function_tools_from_module(module)
    assert names(manager.list_tools()) == ["agent_a", "sea"]
    manager = ManagerAgent()
    manager.add_function_tools_from_module(module, filter=lambda f: f.__name__ == "c")
    assert names(manager.list_tools()) == ["sea"]


def test_sub_agent_names_and_descriptions():
    manager = ManagerAgent()
    manager.add_sub_agent(poet(name="Night & Day", task_placeholder="A theme"))
    manager.add_sub_agent(poet(description=None), {"description": "Sings."}, alias="bard")
    first, second = (entry["function"] for entry in manager.list_tools())
    assert (first["name"], first["description"]) == ("agent_night_day", "Rhymes.")
    assert first["parameters"]["properties"] == {
        "task": {"type": "string", "description": "A theme"}
    }
    assert (second["name"], second["description"]) == ("bard", "Sings.")


@pytest.mark.parametrize(
    ("mode", "properties", "required"), [("NONE", 1, 1), ("OPTIONAL", 2, 1), ("REQUIRED", 2, 2)]
)
def test_context_modes(server, mode, properties, required):
    sub = poet(context_mode=mode, backstory="B", goal="G")
    parameters = team(sub).list_tools()[1]["function"]["parameters"]
    assert list(parameters["properties"]) == ["task", "context"][:properties]
    assert parameters["required"] == ["task", "context"][:required]
    assert run(sub, {"task": "Rhyme.", "context": "C"}) == FINAL
    assert system(server.requests[0]).startswith("Backstory: B\n\nGoal: G\n\n")
    assert ("Context: C\n" in system(server.requests[0])) == (mode != "NONE")


@pytest.mark.parametrize(
    "given",
    ["Go.", [{"role": "user", "content": "Go."}], {"task": "Go."}, {"task": "Go.", "context": " "}],
)
def test_a_direct_caller_must_give_required_context(server, given):
    with pytest.raises(ValueError, match="context"):
        run(poet(context_mode="REQUIRED"), given)
    assert run(poet(context_mode="OPTIONAL"), given) == FINAL
    assert [said(request) for request in server.requests] == [["Go."]]


@pytest.mark.parametrize("arguments", [{}, {"context": ""}])
def test_a_model_is_told_of_missing_context(server, arguments):
    server.script(call("agent_poet", task="Rhyme.", **arguments))
    assert run(team(poet(context_mode="REQUIRED"))) == FINAL
    assert len(server.requests) == 3
    assert "context" in said(server.requests[1], "tool")[0]


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ({"context_mode": "OPTIONAL"}, ""),
        ({"context_mode": "OPTIONAL", "trim_last_user": True}, ""),
        ({"context_mode": "OPTIONAL", "history": True}, "abc"),
        ({"context_mode": "OPTIONAL", "history": True, "trim_last_user": True}, "ab"),
        ({"history": True}, "abc"),
        ({"context_mode": "NONE", "history": True}, ""),
    ],
)
def test_history(server, flags, seen):
    server.script(DELEGATE)
    messages = [{"role": r, "content": c} for r, c in zip(("user", "assistant", "user"), "abc")]
    run(team(poet(**flags), introduction="Private"), messages)
    assert said(server.requests[1], "user", "assistant") == [*seen, "Rhyme."]
    assert "Private" not in system(server.requests[1])


def test_nested_agents_run_their_own_tools_in_any_mode(server):
    middle, leaf = poet(), poet(name="leaf")
    manager = team(middle)
    middle.add_sub_agent(leaf)
    leaf.add_function_tool(double)
    with pytest.raises(ValueError, match="cycle"):
        leaf.add_sub_agent(middle)
    server.script(DELEGATE, call("agent_leaf", task="Count."), DOUBLE, "P.", "Leaf.", "P.", "Poet.")
    assert run(manager, mode="agent-only") == FINAL
    results = [said(server.requests[index], "tool") for index in (3, 5, 7)]
    assert results == [['{"twice": 8}'], ["Leaf."], ["Poet."]]


def test_overrides_merge_onto_the_managers_settings(server):
    stage = {"seed": 1, "top_p": 0.5, "final_instruction_text": "Be brief."}
    stage["final_instruction_mode"] = "overwrite"
    manager = ManagerAgent({**SKIP, "model": "usf-big", "api_key": "ours", "final_response": stage})
    overrides = {"final_response": {"seed": 2}}
    manager.add_sub_agents([{"name": "poet", "description": "R.", "usf_overrides": overrides}])
    server.script(DELEGATE)
    run(manager)
    assert sent(server, "seed") == [None, None, 2, None, 1]
    assert sent(server, "top_p") == [None, None, 0.5, None, 0.5]
    assert sent(server, "model") == ["usf-big"] * 5
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer ours"}
    assert system(server.requests[2]).startswith("Be brief.\n")
