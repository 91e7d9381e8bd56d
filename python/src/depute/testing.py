"""Help for tests that need no key and no network."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._agent import Agent
from ._errors import RunError
from ._journal import Recording, as_recording
from ._model import FunctionModel
from ._options import RunOptions
from ._values import ModelRequest, Path, ToolCall

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ScriptedModel", "assert_replays", "call"]


def assert_replays(
    agent: Agent[Any], recording: Recording | Path, **options: Unpack[RunOptions]
) -> None:
    """Replay an exported run, and fail with a diff if this team takes any step differently."""
    __tracebackhide__ = True
    recording = as_recording(recording)
    try:
        agent.replay(recording, **options).result()
    except RunError as error:
        if not (error.run_id and recording._native.ends_in(error._stopped)):
            raise AssertionError(str(error)) from None


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A reply, or part of a list that is one, which calls a tool."""
    return ToolCall("", name, arguments)


class ScriptedModel(FunctionModel):
    """Gives these replies in order: texts, calls, lists of calls, or functions of the request.

    A run that asks for more raises `AssertionError`. So does leaving a `with` block that has not
    used them all.
    """

    _is_scripted = True

    def __init__(self, replies: Iterable[Any]) -> None:
        super().__init__(self._reply, "scripted", {})
        self._replies = deque([replies] if isinstance(replies, str) else replies)
        self.requests: list[ModelRequest] = []
        """The requests so far."""

    def _reply(self, request: ModelRequest) -> Any:
        self.requests.append(request)
        if not self._replies:
            raise AssertionError(f"the script has no reply left for {request.messages[-1]}")
        reply = self._replies.popleft()
        return reply(request) if callable(reply) else reply

    def __enter__(self) -> ScriptedModel:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._replies and error_type is None:
            raise AssertionError(f"scripted replies were never asked for: {list(self._replies)}")
