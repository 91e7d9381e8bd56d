"""The command under a cap on memory and time, against input that has no end or no bottom."""

import itertools
import json
import resource
import subprocess
from pathlib import Path

import pytest
from served import BINARY

from depute.testing import call

MEMORY, SECONDS = 1 << 30, 100


def capped(*words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    options = {"capture_output": True, "text": True, "timeout": SECONDS, "preexec_fn": cap}
    ran = subprocess.run([BINARY, *words], **options)
    assert ran.returncode in (0, 1, 2), ran.stderr[-500:]
    return ran.stdout + ran.stderr


def run(agents=None, **tool):
    team = {
        "model": {"name": "openai:m", "retries": 0},
        "agents": agents or {"a": {"tools": ["t"]}},
    }
    Path("team.json").write_text(
        json.dumps({**team, "tools": {"t": {"command": ["true"], **tool}}})
    )
    return capped("run", "team.json", "Go", "--db", "runs.db")


def echo(request):
    return request["messages"][-1]["content"][:300]


def test_an_endless_stream_is_cut_off(server):
    server.script("word " * 200_000 for _ in itertools.count())
    assert "32 MiB" in run()


def test_deep_arguments_are_refused_and_the_run_goes_on(server):
    server.script(call("t", deep=json.loads("[" * 500 + "]" * 500)), echo)
    assert "recursion limit" in run(parameters={"type": "object"})


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"command": ["yes"]}, "over 16 MiB"),
        ({"command": ["sh", "-c", "yes >&2"], "timeout": 1}, "timed out"),
        ({"command": ["sh", "-c", "trap '' TERM; sleep 999"], "timeout": 0.2}, "timed out"),
    ],
)
def test_a_tool_that_floods_or_hangs_is_stopped(server, tool, cause):
    server.script(call("t"), echo)
    assert cause in run(**tool)


def test_agents_that_pass_a_task_round_for_ever_are_stopped(server):
    server.otherwise = lambda request: call(request["tools"][0]["function"]["name"])
    agents = {name: {"description": name, "handoffs": [other]} for name, other in ("ab", "ba")}
    assert "max_turns" in run(agents)
    assert len(server.requests) <= 20


def test_delegation_that_calls_itself_is_stopped(server):
    def delegate(request):
        name = request["tools"][0]["function"]["name"]
        has_result = "tool_calls" in json.dumps(request["messages"][-2:]) and "agent_" in name
        if has_result and "agent_b" in json.dumps(request["messages"]):
            return echo(request)
        return call(name, task="Go") if name == "agent_b" else call(name)

    server.otherwise = delegate
    agents = {
        "a": {"description": "a", "delegates": ["b"]},
        "b": {"description": "b", "handoffs": ["a"]},
    }
    assert "32" in run(agents)
    assert len(server.requests) < 200


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "text",
    [
        "agents: {a: {}}\ntools:\n t:\n  parameters:\n"
        + "".join(f"   {line}\n" for line in BOMB.splitlines()),
        "agents: {a: {output: {x: " + "[" * 200_000,
        "agents: {a: {instructions: " + "x" * 5_000_000 + "}}",
    ],
    ids=["aliases", "depth", "size"],
)
def test_a_team_file_that_would_fill_the_memory_is_refused(text):
    Path("team.yaml").write_text(text)
    assert capped("check", "team.yaml").startswith("error: team.yaml")


def test_an_export_with_no_bottom_is_refused():
    Path("run.json").write_text(
        '{"format": 1, "entries": [' + "[" * 1_000_000 + "]" * 1_000_000 + "]}"
    )
    assert "damaged entry" in capped("show", "run.json")
