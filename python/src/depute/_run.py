"""A run, and the four ways to wait for it."""

from __future__ import annotations

import contextlib
import contextvars
import json
import os
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from . import _encoding, _native
from ._errors import Paused, SetupError, of_kind
from ._flight import GRACE_SECONDS, Flight
from ._values import Budget, Json, Result, T, ToolCall, Usage, Waiting

NO_ATTACHMENTS: _native.Attachments = ([None] * 4, (), None, None, None)


@dataclass
class Setting:
    """What a run has on the Python side, and keeps when it is resumed."""

    keeps_alive: object
    deps: object = None
    is_parallel: bool = False
    read_output: Callable[[str, str], Any] | None = None
    """Makes the output from the answer and the name of the agent that gave it."""
    around: Callable[[], contextlib.AbstractContextManager[_native.Session | None]] = (
        contextlib.nullcontext
    )
    """Stands around each stretch of the run, and may give it a session."""
    tool_errors: dict[str, Exception] = field(default_factory=dict)


def answers(
    approve: Iterable[str | Waiting],
    deny: Mapping[str, str] | None,
    results: Mapping[str, Any] | None,
    budget: Budget | None = None,
) -> Json:
    return {
        "budget": budget and vars(budget),
        "approve": [
            getattr(call, "id", call)
            for call in ([approve] if isinstance(approve, (str, Waiting)) else approve)
        ],
        "deny": deny,
        "results": {call: _encoding.result(value) for call, value in (results or {}).items()},
    }


class Run(Generic[T]):
    """One job for a team. It starts when it is used, once, in one of four ways.

    `run.result()` and `await run` give the `Result`. `for event in run` and `async for` give the
    events of every agent as dictionaries; the last is `done`, with the `Result` under `"result"`.
    Each raises a `RunError` if the run stops without an answer. Leaving early cancels the run.
    """

    def __init__(
        self,
        origin: _native.Agent | _native.Stopped,
        spec: Json,
        attachments: _native.Attachments,
        setting: Setting,
    ) -> None:
        self._origin, self._spec, self._attachments, self._setting = (
            origin,
            spec,
            attachments,
            setting,
        )
        self._is_used = self._is_cancelled = False
        self._job: _native.Job | None = None

    def __del__(self) -> None:
        if not self._is_used and any(map(self._spec.get, ("approve", "deny", "results"))):
            message = "a run's answers were never sent; call its `result()`, or await it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def cancel(self) -> None:
        """Stop it, from any thread or task. It raises a `RunError` of kind `cancelled`, which can
        be resumed; a tool that was under way is then in doubt."""
        self._is_cancelled = True
        if self._job:
            self._job.cancel()

    def result(self) -> Result[T]:
        """Run to the end on this thread."""
        result: Result[T] = deque(self._events(streams=False), maxlen=1)[0]["result"]
        return result

    def __iter__(self) -> Generator[Json, None, None]:
        return self._events(streams=True)

    def __await__(self) -> Generator[Any, None, Result[T]]:
        return self._result().__await__()

    def __aiter__(self) -> AsyncGenerator[Json, None]:
        return self._async_events(streams=True)

    async def _result(self) -> Result[T]:
        result: Result[T] = [event async for event in self._async_events(streams=False)][-1][
            "result"
        ]
        return result

    def _events(self, streams: bool) -> Generator[Json, None, None]:
        mailbox, stopped = _native.Mailbox(), None
        with self._under_way(None, mailbox, 0, streams) as flight:
            while stopped is None:
                # Waiting in Python's own call is what lets Ctrl-C and other threads in.
                os.read(mailbox.fileno(), 1)
                for _, letter in mailbox.take():
                    if isinstance(letter, str):
                        yield from json.loads(letter)
                    elif isinstance(letter, _native.Stopped):
                        stopped = letter
                    else:
                        flight.handle(letter)
        yield self._conclude(stopped, flight)

    async def _async_events(self, streams: bool) -> AsyncGenerator[Json, None]:
        import asyncio

        from ._post import office_of

        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        office, stopped = office_of(loop), None
        letters: deque[_native.Letter] = deque()
        arrival: asyncio.Future[None] = loop.create_future()

        def receive(letter: _native.Letter) -> None:
            # A stream's questions keep their place, so a tool starts after its event is read.
            if not streams and isinstance(letter, (_native.Question, int)):
                return context.copy().run(flight.handle, letter)
            letters.append(letter)
            if not arrival.done():
                arrival.set_result(None)

        job = next(office.numbers)
        with self._under_way(loop, office.mailbox, job, streams) as flight:
            office.recipients[job] = receive
            try:
                while stopped is None:
                    if not letters:
                        await arrival
                        arrival = loop.create_future()
                    elif isinstance(letter := letters.popleft(), str):
                        for event in json.loads(letter):
                            yield event
                    elif isinstance(letter, _native.Stopped):
                        stopped = letter
                    else:
                        flight.handle(letter)
            except asyncio.CancelledError:
                # Tools get to clean up before the cancellation goes on.
                flight.close()
                if tasks := [asyncio.wrap_future(task) for task in flight.tasks.values()]:
                    await asyncio.wait(tasks, timeout=GRACE_SECONDS)
                raise
            finally:
                del office.recipients[job]
        yield self._conclude(stopped, flight)

    @contextlib.contextmanager
    def _under_way(
        self, loop: Any, mailbox: _native.Mailbox, job: int, streams: bool
    ) -> Generator[Flight, None, None]:
        if self._is_used:
            raise SetupError("this run has been started already; prepare another")
        self._is_used, setting = True, self._setting
        flight = Flight(
            setting.deps, setting.tool_errors, loop, uses_threads=bool(loop) or setting.is_parallel
        )
        with setting.around() as own_session:
            layer, hooks, session, journal, recording = self._attachments
            attachments = (layer, hooks, own_session or session, journal, recording)
            spec = _encoding.encode({**self._spec, "is_cancelled": self._is_cancelled})
            flight.job = self._job = _native.start(
                self._origin, spec, attachments, mailbox, job, streams
            )
            if self._is_cancelled:
                self.cancel()
            try:
                yield flight
            finally:
                flight.close()

    def _conclude(self, stopped: _native.Stopped, flight: Flight) -> Json:
        if flight.fatal:
            raise flight.fatal
        last: Json = json.loads(stopped.json())
        if last["type"] != "done":
            raise self._error(stopped, last)
        text, agent, read = last["text"], last["agent"], self._setting.read_output
        by_agent = {name: Usage(**usage) for name, usage in last["usage_by_agent"].items()}
        output = read(text, agent) if read else text
        usage, errors = Usage(**last["usage"]), self._setting.tool_errors
        last["result"] = Result(
            output, text, last["run"], agent, usage, by_agent, errors, stopped.messages
        )
        return last

    def _error(self, stopped: _native.Stopped, last: Json) -> Exception:
        kind, setting = last.get("kind", "paused"), self._setting
        if kind == "setup":
            return SetupError(last["error"])
        waiting = list(map(Waiting._read, last.get("waiting", ())))
        doubt = {"in_doubt": " (in doubt: it was interrupted, and may have taken effect)"}
        names = ", ".join(f"`{call.name}`{doubt.get(call.reason, '')}" for call in waiting)
        error = of_kind(kind, last.get("error", f"the run waits for an answer to {names}"))
        error.run_id, error.usage, error._stopped = last["run"], Usage(**last["usage"]), stopped
        error.status, error.text = last.get("status"), last.get("partial_text", "")
        calls = last.get("unfinished") or [
            call for call in last.get("waiting", ()) if not call["frame"]
        ]
        error.tool_calls = [ToolCall(call["id"], call["name"], call["arguments"]) for call in calls]
        error.tool_errors = setting.tool_errors
        error._resumer = lambda *given: Run(stopped, answers(*given), NO_ATTACHMENTS, setting)
        if isinstance(error, Paused):
            error.waiting = waiting
        return error
