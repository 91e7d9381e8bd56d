import contextlib
import os
import signal
import threading
from http.server import ThreadingHTTPServer

import pytest
from served import Served, follow_the_chain, write_team
from support import Receiver, Server

# A background job inherits an ignored SIGINT, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees a real key, a real address or a `.env`."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_TOKEN")) or name.startswith(
            ("OTEL_", "DEPUTE_DB")
        ):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(isolated, monkeypatch):
    """A provider on loopback, which the `openai` and `usf` presets point at."""
    with Server() as server:
        for provider in ("OPENAI", "USF"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url)
            monkeypatch.setenv(f"{provider}_API_KEY", "test-key")
        yield server


@pytest.fixture
def team(server):
    """`team.json` has a desk, billing and a clerk, who pays. Over 100 needs approval."""
    server.otherwise = follow_the_chain
    write_team()


@pytest.fixture
def serve(team):
    """Starts `depute serve` on that team, or another such command."""
    with contextlib.ExitStack() as started:
        yield lambda *words, **variables: started.enter_context(Served(*words, **variables))


@pytest.fixture
def collector(team, monkeypatch):
    """The bodies that an OTLP receiver on loopback gets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.bodies = []
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.server_port}"
        )
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=ours")
        yield receiver.bodies
        receiver.shutdown()
