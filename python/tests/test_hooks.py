"""Hooks and observers that are written in Python."""

import json

import pytest
from support import event
from ways import GPT, add, every_way, last, said

import depute
from depute import Agent, Hook
from depute.testing import ScriptedModel, call


def hook(**methods):
    return type("Custom", (Hook,), {k: staticmethod(v) for k, v in methods.items()})()


def raising(error):
    def function(*_):
        raise error

    return function


async def double(context, call):
    call.input["a"] *= 2


@pytest.mark.parametrize(
    ("methods", "seen"),
    [
        ({"before_tool": double}, "4"),
        ({"before_tool": lambda context, call: 0}, "0"),
        ({"before_tool": raising(depute.Refuse("Not now."))}, "Not now."),
        ({"after_tool": lambda context, call, result: f"{call.name}={result.content}"}, "add=3"),
        ({"after_tool": lambda context, call, result: setattr(result, "content", "Hid.")}, "Hid."),
    ],
)
def test_a_hook_around_a_tool(server, methods, seen):
    server.script(call("add", a=1, b=2))
    Agent(GPT, tools=[add], hooks=[hook(**methods)]).run("Go.")
    assert last(server).endswith(seen)


def test_a_hook_changes_a_request(server):
    def change(context, request):
        request.system, request.tools = "Changed.", []
        request.parameters["temperature"] = 0.25
        request.messages.append({"role": "assistant", "content": "Hm."})

    Agent(GPT, tools=[add]).run("Go.", hooks=[hook(before_model=change)])
    [request] = server.requests
    assert said(request) == ["Changed.", "Go.", "Hm."]
    assert (request["temperature"], request.get("tools")) == (0.25, None)


def signed(number, arguments=None):
    """A call as Gemini makes it: with no id, compact arguments, and state that it wants back."""
    function = {"name": "add", "arguments": arguments or f'{{"a":{number},"b":1.0}}'}
    calls = [{"function": function, "extra_content": {"signature": number}}]
    choice = {"finish_reason": "tool_calls", "message": {"tool_calls": calls}}
    return 200, "application/json", json.dumps({"choices": [choice]})


def calls_sent(server):
    calls = [c for m in server.requests[-1]["messages"] for c in m.get("tool_calls", ())]
    return [
        (c.get("extra_content", {}).get("signature"), c["function"]["arguments"]) for c in calls
    ]


NOTE = {"role": "user", "content": "Note."}


@pytest.mark.parametrize(
    ("edit", "signatures"),
    [
        (lambda old: [*old, NOTE], [1, 2, 3]),
        (lambda old: [NOTE, *old[1:]], [1, 2, 3]),
        (lambda old: [NOTE, *old[1:], NOTE], [1, 2, 3]),
        (lambda old: [NOTE, *old[3:], NOTE], [2, 3]),
        (lambda old: [NOTE, *json.loads(json.dumps(old))], [1, 2, 3]),
        (lambda old: [old[0], *old[1:][-2:]], [3]),
        (
            lambda old: json.loads(json.dumps(old).replace('"content": "3"', '"content": "?"')),
            [1, 2, 3],
        ),
        (lambda old: json.loads(json.dumps(old).replace('"a": 2', '"a": 0')), [1, None, 3]),
    ],
)
def test_replies_that_a_hook_leaves_alone_keep_their_reasoning_state(server, edit, signatures):
    def change(context, request):
        request.messages = edit(request.messages)

    server.script(*map(signed, (1, 2, 3)))
    Agent("openai-chat:m", tools=[add], hooks=[hook(before_model=change)]).run("Go.")
    assert [signature for signature, _ in calls_sent(server)] == signatures


def test_replies_that_differ_only_in_ids_or_in_a_last_digit_are_told_apart(server):
    arguments = '{"a":-0,"b":123456789012345678901234567}'

    def change(context, request):
        if len(request.messages) == 7:
            request.messages[5]["content"][0]["input"]["b"] -= 7
            request.messages = [NOTE, *request.messages[1:3], *request.messages[5:], NOTE]

    server.script(*(signed(number, arguments) for number in (1, 2, 3)))
    Agent("openai-chat:m", tools=[add], hooks=[hook(before_model=change)]).run("Go.")
    masked = '{"a": 0, "b": 123456789012345678901234560}'
    assert calls_sent(server) == [(1, arguments), (None, masked)]


def test_a_hook_that_sets_an_unknown_field_is_told():
    typo = hook(before_model=lambda context, request: setattr(request, "message", []))
    with pytest.raises(depute.SetupError, match="no `message` to set.*`messages`"):
        Agent(ScriptedModel([]), hooks=[typo]).run("Go.")


def test_each_hook_sees_each_agents_own_messages_without_earlier_changes():
    seen = []

    def scribble(context, request):
        request.messages[0]["content"] += "!"
        for message in request.messages[1::2]:
            message["content"][0]["input"].setdefault("marks", []).append(context.turn)

    def watch(context, request):
        seen.append(json.dumps(request.messages))

    asking = [call("agent_clerk", task="Add.")]
    script = [*asking, call("add", a=1, b=2), "3", *asking, "Again 3.", "Done."]
    with ScriptedModel(script) as model:
        clerk = Agent(model, name="clerk", description="Adds.", tools=[add])
        hooks = [hook(before_model=scribble), hook(before_model=watch)]
        Agent(model, tools=[clerk.as_tool()]).run("Go.", hooks=hooks)
    sent = [request.messages for request in model.requests]
    assert seen == list(map(json.dumps, sent))
    assert [m[0]["content"] for m in sent] == ["Go.!", "Add.!", "Add.!", "Go.!", "Add.!", "Go.!"]
    assert [len(m["content"][0]["input"]["marks"]) for m in sent[-1][1::2]] == [1, 1]


@pytest.mark.parametrize(
    "methods",
    [
        {"before_model": lambda context, request: "Safe."},
        {"after_model": lambda context, reply: "Safe."},
        {"after_model": lambda context, reply: setattr(reply, "text", "Safe.")},
    ],
)
def test_a_stream_shows_only_what_a_hook_has_passed(server, methods):
    events = Agent(GPT, hooks=[hook(**methods)]).stream("Go.")
    assert [event["text"] for event in events] == ["Safe.", "Safe."]


@every_way
@pytest.mark.parametrize(
    ("error", "expected"),
    [(depute.Refuse("Stop."), depute.Blocked), (KeyError("Stop."), KeyError)],
)
def test_a_hook_stops_a_run(server, way, error, expected):
    with pytest.raises(expected, match="Stop"):
        way(Agent(GPT, hooks=[hook(before_model=raising(error))]))
    assert server.requests == []


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "1" * 5000, "1e999"], ids=len)
def test_arguments_that_python_cannot_read_are_an_error_result(server, value):
    made = {"index": 0, "function": {"name": "add", "arguments": f'{{"a": {value}, "b": 1}}'}}
    choice = {"finish_reason": "tool_calls", "delta": {"tool_calls": [made]}}
    server.script((200, "text/event-stream", event({"choices": [choice]}) + "data: [DONE]\n\n"))
    watch = hook(
        before_model=lambda _, request: request.messages.insert(0, NOTE),
        after_model=lambda *_: None,
    )
    *_, done = Agent("openai-chat:m", tools=[add], hooks=[watch]).prepare("Go.")
    [result] = done["result"].messages[2]["content"]
    assert (done["text"], result["is_error"]) == ("Done.", True)
    assert "not valid JSON" in last(server)


def test_observers(server):
    server.script(call("add", a=1, b=2))
    seen = []
    Agent(GPT, tools=[add]).run(
        "Go.",
        on_tool_call=lambda made: seen.append(made.name),
        on_iteration=lambda turn, reply: seen.append((turn, reply.stop_reason)),
    )
    assert seen == [(1, "tool_use"), "add", (2, "end_turn")]
