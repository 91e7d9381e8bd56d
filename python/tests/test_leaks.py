"""A planted key is looked for in all that Depute writes, on each way to fail."""

import json
import os
import pty
import subprocess
import traceback
from pathlib import Path

import pytest
from served import BINARY, depute, write_team

from depute import Agent, DeputeError, McpServer, Model
from depute.testing import call

KEY = "sk-planted-0123456789abcdefghij"
COMPLAINT = json.dumps({"error": {"message": f"Incorrect API key: {KEY}"}})
JSON, EVENTS = "application/json", "text/event-stream"
FAULTS = {
    **{f"status {status}": (status, JSON, COMPLAINT) for status in (400, 401, 429, 500)},
    "a proxy's page": (502, "text/html", f"<pre>Authorization: Bearer {KEY}</pre>"),
    "an error as 200": (200, JSON, COMPLAINT),
    "an error event": (200, EVENTS, f"data: {COMPLAINT}\n\n"),
    "broken JSON": (200, JSON, f'{{"choices": {KEY}'),
    "a redirect": (302, JSON, KEY),
    "a complaint as the answer": f"Your key {KEY} has expired.",
}


@pytest.fixture
def planted(team, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")


def stored():
    return b"".join(path.read_bytes() for path in Path().glob("runs.db*") if path.is_file())


@pytest.mark.parametrize("fault", FAULTS)
def test_no_failure_shows_the_key(planted, collector, serve, server, fault):
    server.otherwise = FAULTS[fault]
    write_team(agents={"desk": {"debug": True}})
    ran = depute("run", "team.json", "Go", "--json", "--no-stream")
    assert ran.returncode == 1
    written = [ran.stdout, ran.stderr, depute("export", "latest").stdout, stored(), collector]
    served = serve()
    chat = {"model": "desk", "messages": [{"role": "user", "content": "Go"}]}
    written += [served.ask("POST", "/v1/chat/completions", chat), served.get("/v1/runs")]
    assert server.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert collector and KEY not in repr(written)


@pytest.mark.parametrize("fault", FAULTS)
def test_no_exception_shows_the_key(server, fault):
    server.otherwise = FAULTS[fault]
    model = Model("openai:m", api_key=KEY, retries=0)
    with pytest.raises(DeputeError) as caught:
        Agent(model).run("Go")
    error = caught.value
    shown = [traceback.format_exception(type(error), error, caught.tb), vars(error), model]
    assert KEY not in repr([*shown, McpServer("m", url="http://127.0.0.1:1", api_key=KEY)])


def test_no_command_sees_a_key(planted, server):
    write_team(agents={"desk": {"tools": ["pay"]}}, tools={"pay": {"command": ["env"]}})
    server.script(call("pay"), lambda request: request["messages"][-1]["content"])
    seen = depute("run", "team.json", "Go", DEPUTE_TOKEN=KEY, TEMPORAL_API_KEY=KEY).stdout
    assert "PATH=" in seen and KEY not in seen


@pytest.mark.parametrize(
    "text",
    [
        f"model: {{name: 'openai:m', api_key: {KEY}}}",
        f"model: {{name: 'openai:m', api_key_env: {KEY}}}\nagents: {{a: {{}}}}",
        f"model: {{name: 'openai:m', base_url: 'ftp://me:{KEY}@127.0.0.1'}}\nagents: {{a: {{}}}}",
        f"agents: {{a: {{mcp: [m]}}}}\nmcp:\n  m: {{url: 'http://127.0.0.1:1/{KEY}/mcp'}}",
        f"agents: {{a: {{mcp: [m]}}}}\nmcp:\n  m: {{command: [sh], env: {{PASSWORD: {KEY}}}}}",
    ],
    ids=range(5),
)
def test_no_mistake_in_a_file_shows_a_key(text):
    Path("team.yaml").write_text(text)
    ran = depute("check", "team.yaml")
    assert (ran.returncode, KEY in ran.stderr) == (2, False), ran.stderr


def test_no_control_code_from_a_model_reaches_the_terminal(team, server):
    nasty = "a\x1b]0;title\x07\x9b31m\u202eb"
    server.script(call("agent_billing", task=nasty), call(nasty), nasty, nasty)
    for words in [
        ("run", "team.json", nasty),
        ("show", "latest", "--full"),
        ("runs",),
        ("export", "latest"),
    ]:
        screen, terminal = pty.openpty()
        subprocess.run(
            [BINARY, *words, "--db", "runs.db"], stdout=terminal, stderr=terminal, check=True
        )
        os.close(terminal)
        shown = os.read(screen, 1 << 20).decode(errors="replace")
        os.close(screen)
        assert "title" in shown and not any(
            code in shown for code in ["\x1b]", "\x07", "\x9b", "\u202e"]
        )
