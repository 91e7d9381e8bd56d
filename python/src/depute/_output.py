"""Typed answers."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ._errors import IncompleteReply
from ._hints import Hint, Reader, unchanged
from ._hooks import Hook, Retry
from ._values import Context, ProviderResponse


class Output(Hook):
    """The form of an answer, from a type or a JSON Schema.

    The engine checks the schema. As a hook, this also sends back what the type's own validators
    refuse.
    """

    lets_text_stream = True

    def __init__(self, form: Any, agent: str | None) -> None:
        """`agent` names whose answers have this form; None means whoever answers the caller."""
        reader = Reader()
        schema, self._convert = (
            Hint(dict(form), unchanged) if isinstance(form, Mapping) else reader.read(form)
        )
        self.schema, self.has_validators, self._agent = (
            reader.complete(schema),
            reader.has_validators,
            agent,
        )

    def read(self, text: str) -> Any:
        try:
            return self._convert(json.loads(text))
        except ValueError as cause:
            error = IncompleteReply(f"the answer is not of the output type: {cause}")
            error.kind, error.text = "invalid_output", text
            raise error from cause

    def after_model(self, context: Context[Any], reply: ProviderResponse) -> None:
        is_mine = (
            context.agent.rpartition("/")[2] == self._agent
            if self._agent
            else "/" not in context.agent
        )
        if is_mine and context.speaks and not reply.tool_calls:
            # What is not even of the schema's shape is left to the engine.
            with contextlib.suppress(json.JSONDecodeError, TypeError, AttributeError):
                value = json.loads(reply.text.strip().strip("`").removeprefix("json"))
                try:
                    self._convert(value)
                except ValueError as error:
                    raise Retry(str(error)) from error
