"""The short form of a stream: four kinds of event, for the agent that was called."""

from __future__ import annotations

from ._values import Json, ToolCall


class Summary:
    """Turns a team's events into `text_delta`, `tool_call`, `tool_result` and `done`."""

    def __init__(self) -> None:
        self._shown: list[str] = []
        self._withdrawn = ""

    def __call__(self, event: Json) -> Json | None:
        kind = event["type"]
        if event.get("frame"):
            return None
        if kind == "text_delta":
            text = self._after_retry(event["text"]) if self._withdrawn else event["text"]
            self._shown.append(event["text"])
            return {"type": kind, "text": text} if text else None
        if kind == "text_reset":
            self._shown, self._withdrawn = [], "".join(self._shown) + self._withdrawn
        elif kind == "model_reply":
            self._shown, self._withdrawn = [], ""
        elif kind == "tool_call":
            return {
                "type": kind,
                "tool_call": ToolCall(event["id"], event["name"], event["arguments"]),
            }
        elif kind == "tool_result":
            return {key: event[key] for key in ("type", "id", "name", "content", "is_error")}
        elif kind == "done":
            return {"type": kind, "text": event["text"]}
        return None

    def _after_retry(self, text: str) -> str:
        """This form cannot withdraw text, so a retry skips what it repeats or starts a line."""
        withdrawn, self._withdrawn = self._withdrawn, ""
        if withdrawn.startswith(text) or text.startswith(withdrawn):
            self._withdrawn = withdrawn[len(text) :]
            return text[len(withdrawn) :]
        return "\n" + "".join(self._shown) + text
