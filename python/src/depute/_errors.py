"""The exceptions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._values import ToolCall, Usage, Waiting

if TYPE_CHECKING:
    from ._run import Run


class DeputeError(Exception):
    """The base of all of Depute's exceptions."""


class SetupError(DeputeError, ValueError):
    """A mistake in an agent, a tool, the settings, the input or the environment."""


class RunError(DeputeError):
    """A run stopped without an answer. `resume` continues it and repeats nothing finished."""

    kind: str = ""
    """The engine's name for the cause, such as `rate_limit` or `turn_limit`."""
    run_id: str | None = None
    usage: Usage = Usage()
    status: int | None = None
    """The HTTP status, if a provider gave one."""
    text: str = ""
    """What the model had said so far. It is not an answer."""
    tool_calls: Sequence[ToolCall] = ()
    """The called agent's calls that have no result."""
    tool_errors: Mapping[str, Exception] = {}
    """What tools raised along the way, by call id, with their tracebacks."""
    _resumer: Callable[..., Run[Any]]

    def resume(
        self,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        results: Mapping[str, Any] | None = None,
    ) -> Run[Any]:
        """Prepare to go on. Waiting calls are answered by id: approved, denied with a reason, or
        given a result."""
        return self._resumer(approve, deny, results)

    def __reduce__(self) -> tuple[Any, ...]:
        # What resumes a run cannot leave its process.
        state = {key: value for key, value in vars(self).items() if key != "_resumer"}
        return type(self), self.args, state


class ProviderError(RunError):
    """The provider could not be reached, or rejected the request."""


class IncompleteReply(RunError):
    """The reply was cut off, filtered or refused, or never had the required form."""


class LimitReached(RunError):
    """The agent used all its turns."""


class Blocked(RunError):
    """A hook refused a model call or its reply."""


class Paused(RunError):
    """Calls wait for an approval or a result."""

    waiting: Sequence[Waiting] = ()


KINDS: dict[str, type[RunError]] = {
    **dict.fromkeys(("auth", "quota", "rate_limit", "bad_request"), ProviderError),
    **dict.fromkeys(("context_overflow", "unavailable", "timeout", "bad_reply"), ProviderError),
    **dict.fromkeys(("cut_off", "filtered", "refused", "invalid_output"), IncompleteReply),
    "turn_limit": LimitReached,
    "blocked": Blocked,
    "paused": Paused,
}
