"""A team over HTTP and MCP."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _native
from ._encoding import encode
from ._errors import SetupError
from ._flight import Flight
from ._journal import Journal, as_journal
from ._member import Member
from ._values import Json, Path

if TYPE_CHECKING:
    from typing_extensions import Self


def _log(message: str, error: BaseException) -> None:
    import logging

    logging.getLogger("depute").error(message, exc_info=error)


class _ToolErrors(dict[str, Exception]):
    """No caller is there to read them, so they are logged and not kept."""

    def __setitem__(self, call: str, error: Exception) -> None:
        _log(f"call {call} raised an exception", error)


class _Service(Flight):
    """The Python side of all of a server's runs. An exception fails only the run that met it."""

    def _abort(self, question: _native.Question, error: BaseException) -> None:
        _log("a hook or a model raised an exception", error)
        question.refuse()


class _Running:
    def __init__(self, agent: Member, journal: Journal | Path, deps: object, spec: Json) -> None:
        team, journal, mailbox = agent._team(), as_journal(journal), _native.Mailbox(False)
        team.check_deps(deps)
        self._keeps_alive, self._error, self._ended = (team, journal), "", threading.Event()
        self._native = _native.Serving(team.native, journal._native(), encode(spec), mailbox)
        service = _Service(deps, _ToolErrors(), None, uses_threads=True)
        arguments = (self._deliver, mailbox, service)
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        self._process = os.getpid()
        atexit.register(self.stop)

    def _deliver(self, mailbox: _native.Mailbox, service: _Service) -> None:
        with contextlib.ExitStack() as ending:
            ending.callback(self._ended.set)
            ending.enter_context(service)
            while os.read(mailbox.fileno(), 1):
                for _, letter in mailbox.take():
                    if isinstance(letter, str):
                        self._error = letter
                        return
                    if isinstance(letter, (_native.Question, int)):
                        service.handle(letter)

    def stop(self) -> None:
        """Give model calls and tools 8 seconds to end. Unfinished runs can be resumed."""
        atexit.unregister(self.stop)
        if self._process == os.getpid():
            self._native.stop()
            self._ended.wait()

    def wait(self) -> None:
        """Block until it ends, or until Ctrl-C or SIGTERM stops it."""
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as ending:
            ending.callback(self.stop)
            if threading.current_thread() is threading.main_thread():
                usual = signal.signal(signal.SIGTERM, lambda *_: self._native.stop())
                ending.callback(signal.signal, signal.SIGTERM, usual)
            self._ended.wait()
        if self._error:
            raise SetupError(self._error)


class Server(_Running):
    """Serves a team as `depute serve` does, in the background, from the moment that it is made.

    `token` defaults to DEPUTE_TOKEN, and any `host` but loopback needs one. All runs share `deps`.
    """

    def __init__(
        self,
        agent: Member,
        journal: Journal | Path,
        *,
        host: str = "127.0.0.1",
        port: int = 8642,
        token: str | None = None,
        allow_origins: Iterable[str] = (),
        chat_only: bool = False,
        max_runs: int | None = None,
        deps: object = None,
    ) -> None:
        agent.warm_up()
        spec = {
            "address": (host, port),
            "token": os.environ.get("DEPUTE_TOKEN") or None if token is None else token,
            "allow_origins": list(allow_origins),
            "chat_only": chat_only,
            "max_runs": max_runs,
        }
        super().__init__(agent, journal, deps, spec)
        self.url = self._native.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve_mcp(agent: Member, journal: Journal | Path, *, deps: object = None) -> None:
    """Offer an agent as an MCP tool on standard input and output, until the client leaves.

    Meanwhile `print` goes to standard error, so that it cannot break the protocol.
    """
    with contextlib.redirect_stdout(sys.stderr):
        _Running(agent, journal, deps, {"allow_origins": [], "chat_only": False}).wait()
