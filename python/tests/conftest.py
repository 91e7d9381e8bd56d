import os

import pytest
from support import Server


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees a real key, a real address or a `.env`."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_TOKEN")):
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
