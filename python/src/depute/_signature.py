"""A function's parameters: their schema, and how a model's arguments fill them."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any

from . import _docstrings
from ._errors import SetupError
from ._hints import SCALARS, Hint, Reader, hints_of, unchanged
from ._values import Context, Json

Parameter = inspect.Parameter


class Signature:
    """What Depute knows about a function."""

    def __init__(self, function: Callable[..., Any], has_schema: bool) -> None:
        self.function = function
        code = _code_behind(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(code)
        self.doc = _docstrings.read(_doc(function))
        self._is_lenient = has_schema or self.doc.schema is not None
        self._reader = Reader()
        self._context: str | None = None
        self._hints: dict[str, Hint] = {}

        listed = inspect.signature(function).parameters.values()
        self.takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in listed)
        named = [
            p for p in listed if p.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        ]
        self._positional = [p for p in named if p.kind is Parameter.POSITIONAL_ONLY]
        hints = hints_of(code) if getattr(code, "__annotations__", None) else {}
        self.parameters: dict[str, Parameter] = {}
        for parameter in named:
            hint = hints.get(parameter.name, Any)
            if (typing.get_origin(hint) or hint) is Context:
                self._context = parameter.name
            else:
                self.parameters[parameter.name] = parameter
                self._hints[parameter.name] = self._read(parameter.name, hint)

    def _read(self, name: str, hint: Any) -> Hint:
        try:
            return self._reader.read(hint)
        except SetupError as error:
            if self._is_lenient:
                return Hint({}, unchanged)
            raise SetupError(f"parameter `{name}`: {error}") from error

    def required(self) -> list[tuple[str, bool]]:
        """Each parameter that a model fills, with whether it must."""
        return [(name, p.default is Parameter.empty) for name, p in self.parameters.items()]

    def schema(self) -> Json:
        """The schema from the docstring and the hints."""
        if self.doc.schema is not None:
            return self.doc.schema
        properties = {
            name: self._property(parameter) for name, parameter in self.parameters.items()
        }
        required = [name for name, is_required in self.required() if is_required]
        schema: Json = {"type": "object", "properties": properties, "required": required}
        return self._reader.complete(
            schema if self.takes_any else {**schema, "additionalProperties": False}
        )

    def _property(self, parameter: Parameter) -> Json:
        schema, written = (
            self._hints[parameter.name].schema,
            self.doc.parameters.get(parameter.name, {}),
        )
        # A hint that agrees with the docstring's type may say more, such as the allowed values.
        if "type" in written and (
            not schema or schema.get("type", written["type"]) != written["type"]
        ):
            schema = written
        elif "description" in written:
            schema = {**schema, "description": written["description"]}
        has_plain_default = parameter.default is not None and type(parameter.default) in SCALARS
        return {**schema, "default": parameter.default} if has_plain_default else schema

    def bind(self, arguments: Json, context: Callable[[], Context[Any]]) -> Callable[[], Any]:
        """The call that these arguments make, with each as the type that is declared for it."""
        values = {
            name: value
            for name, value in arguments.items()
            if self.takes_any or name in self._hints
        }
        for name, (_, convert) in self._hints.items():
            if convert is not unchanged and values.get(name) is not None:
                try:
                    values[name] = convert(values[name])
                except (TypeError, ValueError) as error:
                    raise ValueError(f"invalid argument `{name}`: {error}") from error
        if self._context:
            values[self._context] = context()
        positional = [values.pop(p.name, p.default) for p in self._positional]
        return functools.partial(self.function, *positional, **values)


def _code_behind(function: Any) -> Any:
    """What holds the hints of a partial, a wrapper or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    return (
        function if inspect.isroutine(function) or inspect.isclass(function) else function.__call__
    )


def _doc(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.getdoc(function) or ""
