"""What a docstring says about a tool."""

from __future__ import annotations

import json
import re
import textwrap
from typing import NamedTuple

from . import _native
from ._errors import SetupError
from ._values import Json

# People paste fences of U+02CB from rendered manuals.
YAML_BLOCK = re.compile(r"^[ \t]*[`ˋ]{3} *ya?ml *\n(.*?)^[ \t]*[`ˋ]{3}", re.MULTILINE | re.DOTALL)
SECTION = re.compile(r"^\s*(Args:|Arguments:|Parameters|Params:|:param )", re.MULTILINE)
NULLABLE = r"(?:typing\.)?Optional\[(.+)\]|(.+)\| *None"
TYPES = {
    **dict.fromkeys(("str", "string"), "string"),
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("list", "array", "sequence", "tuple", "set"), "array"),
    **dict.fromkeys(("dict", "object", "mapping"), "object"),
}


class Docstring(NamedTuple):
    description: str
    schema: Json | None
    """The schema in its YAML block."""
    parameters: dict[str, Json]
    """A type and a description, where it has them, for each parameter that it lists."""


def read(text: str) -> Docstring:
    for block in YAML_BLOCK.finditer(text):
        try:
            written = json.loads(_native.parse_yaml(textwrap.dedent(block[1])))
        except SetupError as error:
            text = text.replace(block[0], "")
            if SECTION.search(text):
                continue
            raise SetupError(f"the YAML in its docstring is not valid: {error}") from error
        if isinstance(written, dict) and "parameters" in written:
            prose = text.replace(block[0], "").strip()
            return Docstring(written.get("description") or prose, written["parameters"], {})
    if not SECTION.search(text):
        return Docstring(text, None, {})

    import docstring_parser

    if SECTION.match(text):
        # The parser takes a first line for the summary, and `cleandoc` has unindented what follows.
        title, _, rest = text.partition("\n")
        text = f"\n{title}\n{textwrap.indent(rest, '    ')}"
    parsed = docstring_parser.parse(text)
    parameters = {
        entry.arg_name: _schema(entry.type_name or "")
        | ({"description": entry.description} if entry.description else {})
        for entry in parsed.params
    }
    return Docstring((parsed.description or "").strip(), None, parameters)


def _schema(name: str) -> Json:
    if nullable := re.fullmatch(NULLABLE, name.strip()):
        schema = _schema(nullable[1] or nullable[2])
        return {**schema, "type": [schema["type"], "null"]} if schema else {}
    found = re.fullmatch(r"(?:typing\.)?(\w+)(?:\[(.*)\])?", name.strip())
    kind = found and TYPES.get(found[1].lower())
    if not found or not kind:
        return {}
    return {"type": kind, "items": _schema(found[2] or "")} if kind == "array" else {"type": kind}
