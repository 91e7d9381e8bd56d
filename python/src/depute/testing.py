"""A model for tests, which needs no key and no network."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from ._model import FunctionModel
from ._values import ModelRequest, ToolCall

__all__ = ["ScriptedModel", "call"]


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A reply, or part of a list that is one, which calls a tool."""
    return ToolCall("", name, arguments)


class ScriptedModel(FunctionModel):
    """Gives these replies in order: texts, calls, lists of calls, or functions of the request.

    A run that asks for more raises `AssertionError`. So does leaving a `with` block that has not
    used them all.
    """

    def __init__(self, replies: Iterable[Any]) -> None:
        super().__init__(self._reply, "scripted")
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
