"""Calls as Qwen3.5 and Qwen3-Coder write them: a tag for each argument, whose type only the schema tells."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from pdray.client.grammars.lark import json_rule
from pdray.client.tools.lark import bounded, literal
from pdray.client.tools.request import Call, Schema, ToolUse
from pdray.protocol.errors import InvalidRequestError, quote

VALUE_BEGIN, VALUE_END = "<parameter=", "\n</parameter>"
RAW_VALUE_RULES = {
    "raw_value[lazy]": r"/(?s:.*)\n<\/parameter>/",
    "any_argument": f'{literal(VALUE_BEGIN)} /[\\w.-]+/ ">" raw_value "\\n"',
}
"""The rules that `body_rule` refers to."""

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_ARGUMENT = re.compile(rf"\s*{VALUE_BEGIN}([^>\n]+)>(.*?){VALUE_END}", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # the templates write past calls so
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_UNDERSTOOD = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_MAX_SUBSCHEMAS = 64  # that are searched for an argument's types


def read_body(body: str, use: ToolUse) -> Call | None:
    if not (match := _FUNCTION.match(body)):
        return None
    name, end, arguments = match[1], match.end(), {}
    tool = use.tools.get(name)
    while match := _ARGUMENT.match(body, end):
        key, text, end = match[1], match[2].removeprefix("\n"), match.end()
        if key in arguments:
            return None
        root = tool.parameters if tool else {}
        schema = root.get("properties", {}).get(key, {})
        if tool and use.is_enforced(tool):
            value = text if _is_written_raw(schema) else _as_json(text)
        elif f"\n{VALUE_BEGIN}" in text:  # it was not closed, and has swallowed the next
            return None
        else:
            value = _typed(text, _types_of(schema, root))
        arguments[key] = value
    return Call(name, msgspec.json.encode(arguments).decode()) if body[end:].strip() == "</function>" else None


def write_body(name: str, arguments: Any) -> str:
    values = arguments.items() if isinstance(arguments, dict) else [("input", arguments)]
    texts = {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in values}
    written = (f"{VALUE_BEGIN}{key}>\n{text}{VALUE_END}\n" for key, text in texts.items())
    return f"<function={name}>\n{''.join(written)}</function>"


def body_rule(name: str, schema: Schema | None) -> str:
    arguments = ["any_argument*"] if schema is None else bounded(_argument_rules(name, schema))
    return " ".join([literal(f"<function={name}>\n"), *arguments, literal("</function>")])


def _argument_rules(name: str, root: Schema) -> Iterator[str]:
    def refuse(what: str) -> InvalidRequestError:
        return InvalidRequestError(f"tool_format qwen3_xml cannot hold calls of {quote(name)} to {what}")

    if unknown := sorted(root.keys() - _UNDERSTOOD):
        raise refuse(f"{quote(unknown[0])} at the top of its parameters")
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(root)):
        raise refuse("a $ref that points outside $defs")
    required = root.get("required", [])
    if not (isinstance(required, list) and all(key in root.get("properties", {}) for key in map(str, required))):
        raise refuse("a required argument that is not among its properties")
    definitions = {key: root[key] for key in _DEFINITIONS if key in root}
    for key, schema in root.get("properties", {}).items():
        if not re.fullmatch(r"[^>\n]+", key) or not isinstance(schema, dict):
            raise refuse(f"the argument {quote(key)}")
        if not _is_written_raw(schema):
            whole = schema | definitions if '"$ref"' in json.dumps(schema) else schema
            value = f'"\\n" {json_rule(whole, f"the parameters of {name}")} {literal(VALUE_END)}'
        elif "enum" in schema:
            value = "(" + " | ".join(literal(f"\n{choice}{VALUE_END}") for choice in schema["enum"]) + ")"
        else:
            value = "raw_value"
        yield f'({literal(f"{VALUE_BEGIN}{key}>")} {value} "\\n"){"" if key in required else "?"}'


def _is_written_raw(schema: object) -> bool:
    """Under a grammar, any other value is written as JSON, even a string, as only JSON can be held to its schema."""
    if (
        not isinstance(schema, dict)
        or schema.get("type") != "string"
        or schema.keys() - _ANNOTATIONS - {"type", "enum"}
    ):
        return False
    choices = schema.get("enum", [""])
    return isinstance(choices, list) and bool(choices) and all(isinstance(c, str) and "\n" not in c for c in choices)


def _as_json(text: str) -> msgspec.Raw | str:
    """Raw, so that no number is rounded."""
    try:
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return text


def _typed(text: str, types: set[str]) -> msgspec.Raw | str:
    """Text stays text if it may, unless it reads as another type that the schema admits. No type admits all."""
    value = _as_json(_PYTHON_CONSTANTS.get(text.strip(), text))
    if isinstance(value, str):
        return text
    first = bytes(value)[:1].decode()
    kind = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}.get(
        first, "number"
    )
    return value if kind != "string" and (kind in types or "string" not in types) else text


def _types_of(schema: object, root: Schema) -> set[str]:
    types: set[str] = set()
    unseen = [schema]
    for _ in range(_MAX_SUBSCHEMAS):
        if not unseen or not isinstance(part := unseen.pop(), dict):
            continue
        named = part.get("type", [])
        types |= {"number" if each == "integer" else str(each) for each in _listed(named)}
        values = _listed(part.get("enum", [])) + ([part["const"]] if "const" in part else [])
        types |= {_JSON_TYPES.get(type(value), "null") for value in values}
        unseen += [each for keyword in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(keyword, []))]
        match str(part.get("$ref")).split("/"):
            case ["#", group, name] if isinstance(root.get(group), dict):
                unseen.append(root[group].get(name))
    return types


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
