"""The reference MCP servers, the MCP conformance suite, and schemathesis."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from served import depute, until

from depute import Agent, McpServer
from depute.testing import ScriptedModel, call

HERE = Path(__file__).parent
OLDER, NEWER = "2025-11-25", "2026-07-28"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("NODE_OPTIONS", f'--require "{HERE / "loopback.cjs"}"')


def passes(*command):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-3000:]
    print(ran.stdout[-1500:])


def test_an_agent_writes_and_reads_through_the_filesystem_server(server):
    Path("docs").mkdir()
    files = {"command": ["mcp-server-filesystem", "./docs"], "approval": ["write_file"]}
    team = {"model": "openai:m", "agents": {"desk": {"mcp": ["files"]}}, "mcp": {"files": files}}
    Path("team.json").write_text(json.dumps(team))
    note = str(Path("docs/note.txt").absolute())
    server.script(
        call("write_file", path=note, content="Größe 42"), call("read_text_file", path=note)
    )
    server.script(lambda request: request["messages"][-1]["content"])
    paused = json.loads(depute("run", "team.json", "Go", "--json").stdout.splitlines()[-1])
    assert not Path(note).exists()
    assert (
        depute("resume", "latest", "--approve", paused["waiting"][0]["id"]).stdout == "Größe 42\n"
    )


@pytest.fixture(params=["stdio", "http"])
def everything(request):
    if request.param == "stdio":
        yield McpServer("all", command=["mcp-server-everything", "stdio"])
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command, variables = ["mcp-server-everything", "streamableHttp"], {"PORT": str(port)}
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            until(is_up)
            yield McpServer("all", url=f"http://127.0.0.1:{port}/mcp")
        finally:
            process.kill()


def test_an_agent_uses_the_everything_server(everything):
    calls = [
        call("echo", message="hi"),
        call("get-structured-content", location="Chicago"),
        call("get-resource-links", count=1),
        call("get-tiny-image"),
    ]
    agent = Agent(ScriptedModel([calls, "Done."]), mcp=[everything], parallel=4)
    results = agent.prepare("Go").result().messages[2]["content"]
    echo, weather, links, image = (result["content"] for result in results)
    assert (echo, "temperature" in json.loads(weather), "](demo://" in links) == (
        "Echo: hi",
        True,
        True,
    )
    assert [part["type"] for part in image] == ["text", "image", "text"]


def scenarios(both, older, newer):
    return [(name, OLDER) for name in both + older] + [(name, NEWER) for name in both + newer]


# The others need tools with set names and results, or what we do not offer: resources, prompts,
# sampling, elicitation, tasks, sessions and OAuth.
@pytest.mark.parametrize(
    ("scenario", "revision"),
    scenarios(
        [
            "tools-list",
            "tools-call-error",
            "dns-rebinding-protection",
            "server-sse-multiple-streams",
        ],
        ["server-initialize", "ping"],
        ["http-header-validation"],
    ),
)
def test_our_server_conforms(serve, scenario, revision):
    team = Path("team.json")
    team.write_text(team.read_text().replace('"desk":', '"test_error_handling":'))
    options = ["--scenario", scenario, "--spec-version", revision]
    passes("conformance", "server", "--url", f"{serve().url}/mcp", *options)


@pytest.mark.parametrize(
    ("scenario", "revision"),
    scenarios(
        ["tools_call", "json-schema-2020-12-preservation"],
        ["initialize", "sse-retry"],
        [
            "request-metadata",
            "http-standard-headers",
            "http-custom-headers",
            "http-invalid-tool-headers",
            "json-schema-ref-no-deref",
        ],
    ),
)
def test_our_client_conforms(scenario, revision):
    client = f"{sys.executable} {HERE / 'conformance_client.py'}"
    options = ["--scenario", scenario, "--spec-version", revision]
    passes("conformance", "client", "--command", client, *options)


def test_schemathesis_finds_no_fault_in_the_run_api(serve, server):
    follow = server.otherwise
    server.otherwise = lambda request: follow(request) if "Pay 5" in json.dumps(request) else "Hi."
    served = serve(DEPUTE_TOKEN="open-sesame")
    options = ["--checks", "all", "--seed", "1", "--max-examples", os.environ.get("EXAMPLES", "30")]
    token = ["--header", "Authorization: Bearer open-sesame"]
    passes(
        "schemathesis", "run", f"{served.url}/openapi.json", "--url", served.url, *options, *token
    )
