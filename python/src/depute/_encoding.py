"""Python values as the JSON that the engine reads."""

from __future__ import annotations

import json
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from typing import Any

from . import _native
from ._values import Json, Media, ProviderResponse, ToolCall, ToolResult, Usage


def _simplify(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (ItemsView, KeysView, ValuesView, range)):
        return list(value)
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


_write = json.JSONEncoder(ensure_ascii=False, default=_simplify).encode


_read = json.JSONDecoder().raw_decode


def decode(text: str) -> Any:
    """The engine's JSON, which has no white space around it to look for."""
    return _read(text)[0]


def encode(value: object) -> bytes:
    """JSON bytes. Half a surrogate pair, as in an undecodable file name, becomes `?`."""
    return _write(value).encode("utf-8", "replace")


def shown(value: object) -> _native.Shown:
    """What a model is shown for a value: text and media as they are, and the rest as JSON."""
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, (list, tuple)) else [value]
    if any(isinstance(part, Media) for part in parts):
        return prompt(parts)
    if value is None:
        return "Done."
    try:
        return _write(value)
    except TypeError:
        # Its keys are not text.
        return _write(_simplify([value])[0])


def prompt(value: object) -> _native.Shown:
    """The same for a prompt, where a list of texts is not data."""
    if not isinstance(value, (list, tuple)):
        return shown(value)
    parts: list[str | Media] = []
    for item in value:
        some = item if isinstance(item, Media) else shown(item)
        parts += some if isinstance(some, tuple) else [some]
    return tuple(parts)


def content(value: object) -> Any:
    """The same as JSON, in which media are blocks."""
    parts = shown(value)
    return parts if isinstance(parts, str) else list(map(_block, parts))


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = "document" if part.is_pdf else "image"
    return {"type": kind, "source": {"type": "url", "url": part.url}}


def result(value: object) -> Json:
    """What a tool returned, as a result."""
    if not isinstance(value, ToolResult):
        return {"content": content(value), "is_error": False}
    given = value.content
    is_blocks = isinstance(given, list) and any(
        isinstance(b, dict) and "source" in b for b in given
    )
    return {"content": given if is_blocks else content(given), "is_error": value.is_error}


def reply(value: object) -> Json:
    """A text, a call, a list of calls or a whole response, as a model's reply."""
    if isinstance(value, ProviderResponse):
        calls, usage = list(map(vars, value.tool_calls)), value.usage and vars(value.usage)
        return {"text": value.text, "calls": calls, "usage": usage}
    parts = value if isinstance(value, list) else [value]
    if parts and all(isinstance(part, ToolCall) for part in parts):
        return {"text": "", "calls": list(map(vars, parts))}
    return {"text": value if isinstance(value, str) else _write(value), "calls": []}


def response(said: Json) -> ProviderResponse:
    """A model's reply, from the engine's form."""
    calls = [ToolCall(**call) for call in said["calls"]]
    reason = "tool_use" if calls else "end_turn"
    return ProviderResponse(said["text"], calls, reason, Usage(**said["usage"]), said["commentary"])
