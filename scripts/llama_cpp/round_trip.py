"""Run the team against llama-server, and check Depute's events and the server's own log."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
DEPUTE, SERVER, MODEL = (Path(argument).absolute() for argument in sys.argv[1:])
LOG = MODEL.with_name("server.log")
# Nothing else is inherited, so no proxy, key or LLAMA_ARG_ variable can change the run.
ENV = {"PATH": os.environ["PATH"], "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
ARGUMENTS = {"item": "tent"}
RESULT = "47 left"


class Failed(Exception):
    pass


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failed(f"{what}: expected {wanted!r}, found {found!r}")


def logged(server: subprocess.Popen[bytes], pattern: str, count: int = 1) -> list[str]:
    """Wait for whole lines that end with the pattern, since the log lags behind the replies."""
    deadline = time.monotonic() + 60
    while len(found := re.findall(pattern + "\n", LOG.read_text("utf-8", "replace"))) < count:
        if server.poll() is not None or time.monotonic() > deadline:
            raise Failed(f"the server did not log `{pattern}`")
        time.sleep(0.1)
    return found


@contextmanager
def serving() -> Iterator[subprocess.Popen[bytes]]:
    options = "--host 127.0.0.1 --port 0 --threads 1 --device none --ctx-size 1024 --parallel 1"
    options += " --no-warmup --fit off --flash-attn off --cache-ram 0 --offline --no-ui --verbose"
    template = ["--jinja", "--chat-template-file", str(HERE / "template.jinja")]
    command = [str(SERVER), "--model", str(MODEL), *options.split(), *template]
    with LOG.open("wb") as log:
        server = subprocess.Popen(command, env=ENV, stdout=log, stderr=log)
    try:
        yield server
    finally:
        server.kill()
        server.wait()


def check_run(url: str, stream: bool) -> None:
    command = [str(DEPUTE), "run", str(HERE / "team.yaml"), "Check the stock: tent", "--json"]
    run = subprocess.run(
        [*command, "--no-journal", *([] if stream else ["--no-stream"])],
        env={**ENV, "LLAMA_BASE_URL": f"{url}/v1"},
        cwd=MODEL.parent,  # Away from any .env file.
        stdout=subprocess.PIPE,
        timeout=120,
    )
    events = [json.loads(line) for line in run.stdout.splitlines()]
    if run.returncode or not events or events[-1]["type"] != "done":
        raise Failed(f"depute exited with {run.returncode}, and its last event was {events[-1:]}")
    started = [(e["name"], e["arguments"]) for e in events if e["type"] == "tool_started"]
    expect("tools started", started, [("stock", ARGUMENTS)])
    results = [(e["content"], e["is_error"]) for e in events if e["type"] == "tool_result"]
    expect("tool results", results, [(RESULT, False)])
    text, usage = events[-1]["text"], events[-1]["usage"]
    # The number is in no prompt but the tool's result.
    expect(f"47 is in the answer {text!r}", "47" in text, True)
    expect(f"{usage} is above zero", min(usage["input_tokens"], usage["output_tokens"]) > 0, True)


def check_traffic(server: subprocess.Popen[bytes], stream: bool) -> None:
    statuses = logged(server, r"done request: POST /v1/chat/completions \S+ (\d+)", 2)
    expect("statuses", statuses, ["200", "200"])
    requests = [json.loads(body) for body in logged(server, r"request: +(\{.*)", 2)]
    expect("streaming", [request.get("stream", False) for request in requests], [stream] * 2)

    replies = logged(server, r"streamed chunk: data: (\{.*)" if stream else r"response: (\{.*)")
    choices = [choice for reply in replies for choice in json.loads(reply)["choices"]]
    messages = [choice["delta" if stream else "message"] for choice in choices]
    pieces: list[Any] = [call for message in messages for call in message.get("tool_calls", [])]
    expect("the server sent tool_calls", bool(pieces), True)
    arguments = "".join(piece["function"]["arguments"] for piece in pieces)
    expect("the server's arguments", json.loads(arguments), ARGUMENTS)

    call_id = pieces[0]["id"]
    call = {
        "id": call_id,
        "type": "function",
        "function": {"name": "stock", "arguments": arguments},
    }
    *_, asked, answered = requests[1]["messages"]
    expect("the call sent back", asked.get("tool_calls"), [call])
    expect("its result", answered, {"role": "tool", "tool_call_id": call_id, "content": RESULT})


# These signals then unwind as Ctrl-C does, which stops the server.
signal.signal(signal.SIGTERM, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.default_int_handler)
for mode, stream in ("streamed", True), ("not streamed", False):
    try:
        with serving() as server:
            check_run(logged(server, r"server is listening on (\S+)")[0], stream)
            check_traffic(server, stream)
    except (Failed, OSError, ValueError, subprocess.TimeoutExpired) as error:
        sys.exit(f"llama.cpp check failed, {mode}: {error} (see {LOG})")
    except KeyboardInterrupt:
        sys.exit("llama.cpp check failed: interrupted")
print("llama.cpp check passed: a tool call made the round trip, streamed and not")
