"""Teams of LLM agents that run as one log, on a Rust engine."""

from ._agent import Agent, OrchestratorAgent
from ._errors import (
    Blocked,
    DeputeError,
    IncompleteReply,
    LimitReached,
    Paused,
    ProviderError,
    RunError,
    SetupError,
)
from ._hooks import Hook, Refuse, Retry
from ._model import Model
from ._run import Run
from ._session import MemoryJournal, Session
from ._shell import shell
from ._staged import ManagerAgent, Outcome, SubAgent
from ._tool import Tool, tool
from ._values import (
    Context,
    Media,
    ModelRequest,
    ProviderResponse,
    Result,
    ToolCall,
    ToolResult,
    Usage,
    Waiting,
)

__all__ = [
    "Agent",
    "Blocked",
    "Context",
    "DeputeError",
    "Hook",
    "IncompleteReply",
    "LimitReached",
    "ManagerAgent",
    "Media",
    "MemoryJournal",
    "Model",
    "ModelRequest",
    "OrchestratorAgent",
    "Outcome",
    "Paused",
    "ProviderError",
    "ProviderResponse",
    "Refuse",
    "Result",
    "Retry",
    "Run",
    "RunError",
    "Session",
    "SetupError",
    "SubAgent",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Usage",
    "Waiting",
    "shell",
    "tool",
]
