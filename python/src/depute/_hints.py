"""From type hints to JSON Schema, and from JSON to values of those types.

JSON's own types are handled here, so that most programs never import pydantic. It does the rest.
"""

from __future__ import annotations

import collections.abc
import json
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Union

from ._errors import SetupError
from ._values import Json

SCALARS: dict[object, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
LISTS = (list, collections.abc.Sequence, collections.abc.Iterable)
DICTS = (dict, collections.abc.Mapping)
UNIONS = (Union, getattr(types, "UnionType", Union))


class Hint(NamedTuple):
    schema: Json
    convert: Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


def hints_of(owner: Any) -> dict[str, Any]:
    """The resolved hints of a function or a class."""
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except (NameError, TypeError):
        pass
    # A postponed hint may name a class that is local to a caller, or use syntax newer than 3.9.
    names: dict[str, Any] = {}
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == getattr(owner, "__module__", None):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    module = getattr(owner, "__globals__", None) or vars(sys.modules[owner.__module__])
    return {
        name: _resolve(name, hint, module, names)
        for name, hint in owner.__annotations__.items()
        if name != "return"
    }


def _resolve(name: str, hint: object, module: Json, names: Json) -> Any:
    try:
        if isinstance(hint, str) and sys.version_info < (3, 10):
            from eval_type_backport import eval_type_backport

            return eval_type_backport(typing.ForwardRef(hint), module, names)
        holder = types.SimpleNamespace(__annotations__={name: hint})
        return typing.get_type_hints(holder, module, names, include_extras=True)[name]
    except NameError as error:
        raise SetupError(
            f"the type of `{name}` cannot be found ({error}); import it at run time"
        ) from error


class Reader:
    """Reads the hints of one schema, and collects the definitions that they share."""

    def __init__(self) -> None:
        self.definitions: Json = {}
        self.has_validators = False
        self._open: list[object] = []

    def complete(self, schema: Json) -> Json:
        return {**schema, "$defs": self.definitions} if self.definitions else schema

    def read(self, hint: Any) -> Hint:
        kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object:
            return Hint({}, unchanged)
        if kind is Annotated and all(isinstance(note, str) for note in inner[1:]):
            schema, convert = self.read(inner[0])
            return Hint({**schema, "description": " ".join(inner[1:])}, convert)
        if any(kind is scalar for scalar in SCALARS):
            return Hint({"type": SCALARS[kind]}, {int: _integer, float: float}.get(kind, unchanged))
        if kind is Literal and all(type(choice) in SCALARS for choice in inner):
            kinds = {SCALARS[type(choice)] for choice in inner}
            return Hint(
                {**({"type": kinds.pop()} if len(kinds) == 1 else {}), "enum": list(inner)},
                unchanged,
            )
        if kind in LISTS:
            schema, convert = self.read(inner[0] if inner else Any)
            return Hint(
                {"type": "array", "items": schema},
                _each(convert, lambda items: [convert(i) for i in items]),
            )
        if kind in DICTS and inner[:1] in ((), (str,)):
            schema, convert = self.read(inner[1] if inner else Any)
            shape = {"type": "object", **({"additionalProperties": schema} if schema else {})}
            return Hint(
                shape, _each(convert, lambda named: {k: convert(v) for k, v in named.items()})
            )
        if kind in UNIONS:
            return self._union(inner)
        if isinstance(hint, type) and hasattr(hint, "__required_keys__") and hint not in self._open:
            return self._typed_dict(hint)
        return self._with_pydantic(hint)

    def _union(self, members: tuple[Any, ...]) -> Hint:
        hints = [self.read(member) for member in members]
        schema = {"anyOf": [hint.schema for hint in hints]}
        if all(hint.convert is unchanged for hint in hints):
            return Hint(schema, unchanged)

        def convert(value: Any) -> Any:
            if type(value) in members and type(value) in SCALARS:
                return value
            return next(
                (hint.convert(value) for hint in hints if self._fits(hint.schema, value)), value
            )

        return Hint(schema, convert)

    def _fits(self, schema: Json, value: object) -> bool:
        from . import _native
        from ._encoding import encode

        checker = _native.Tool(encode({"parameters": self.complete(schema)}))
        return checker.fault(json.dumps(value)) is None

    def _typed_dict(self, hint: Any) -> Hint:
        self._open.append(hint)
        fields, required = {}, []
        for name, member in hints_of(hint).items():
            # With postponed hints, `__required_keys__` has not seen these markers.
            marker = getattr(typing.get_origin(member), "_name", None)
            if marker in ("Required", "NotRequired"):
                member = typing.get_args(member)[0]
            if marker == "Required" or (marker != "NotRequired" and name in hint.__required_keys__):
                required.append(name)
            fields[name] = self.read(member)
        self._open.pop()
        properties = {name: field.schema for name, field in fields.items()}
        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
        return Hint(
            schema,
            lambda given: {k: fields[k].convert(v) if k in fields else v for k, v in given.items()},
        )

    def _with_pydantic(self, hint: Any) -> Hint:
        import pydantic

        try:
            adapter = pydantic.TypeAdapter(hint)
            schema = adapter.json_schema()
        except pydantic.PydanticUserError as error:
            cause = str(error).partition("\n")[0]
            raise SetupError(f"a model cannot give a value of type {hint!r}: {cause}") from error
        for name, definition in schema.pop("$defs", {}).items():
            if self.definitions.setdefault(name, definition) != definition:
                raise SetupError(f"two different types are named {name}; rename one")
        schema.pop("title", None)
        self.has_validators = True
        return Hint(schema, lambda value: adapter.validate_json(json.dumps(value)))


def _integer(value: Any) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not an integer")
    return int(value)


def _each(convert: Callable[[Any], Any], convert_all: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return unchanged if convert is unchanged else convert_all
