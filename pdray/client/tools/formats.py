"""The ways in which models write a call."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from pdray.client.grammars.lark import json_rule
from pdray.client.tools import xml_calls
from pdray.client.tools.lark import literal
from pdray.client.tools.request import Call, Schema, ToolUse
from pdray.protocol.settings import ToolFormatName


class Quoting(NamedTuple):
    """How a call sets values apart, within which its closing tag means nothing."""

    begin: str
    end: str
    escape: str | None = None  # a pattern


class ToolFormat(NamedTuple):
    """A call is `opener`, a body and `closer`. With no closer, it is the whole reply, and `opener` is optional."""

    opener: str
    closer: str
    quoting: Quoting
    read_body: Callable[[str, ToolUse], Call | None]  # None if it is malformed
    write_body: Callable[[str, Any], str]  # of a function's name and its arguments
    body_rule: Callable[[str, Schema | None], str]  # Lark for a function's calls; with no schema, any arguments

    def write(self, name: str, arguments: Any) -> str:
        body = self.write_body(name, arguments)
        return f"{self.opener}\n{body}\n{self.closer}" if self.closer else body


def _json_format(opener: str, closer: str, key: str) -> ToolFormat:
    def read_body(body: str, _: ToolUse) -> Call | None:
        try:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(fields.pop("name", b""), type=str)
        except (msgspec.DecodeError, RecursionError):
            return None
        # With no tag to mark a call, an answer that happens to be JSON with a name must not pass for one.
        given = fields.pop(key, None) or fields.pop("arguments", msgspec.Raw(b"{}" if closer else b""))
        arguments = bytes(given).decode()
        return Call(name, arguments) if name and arguments.startswith("{") and fields.keys() <= {"type"} else None

    def write_body(name: str, arguments: Any) -> str:
        return json.dumps({"name": name, key: arguments}, ensure_ascii=False)

    def body_rule(name: str, schema: Schema | None) -> str:
        head = f'{{"name": "{name}", "{key}": '
        arguments = json_rule(schema or {"type": "object"}, f"the parameters of {name}")
        return f"{literal(head)} {arguments} {literal('}')}"

    return ToolFormat(opener, closer, Quoting('"', '"', r"\\."), read_body, write_body, body_rule)


FORMATS: dict[ToolFormatName, ToolFormat] = {
    "hermes": _json_format("<tool_call>", "</tool_call>", "arguments"),
    "llama3": _json_format("<|python_tag|>", "", "parameters"),
    "qwen3_xml": ToolFormat(
        "<tool_call>",
        "</tool_call>",
        Quoting(xml_calls.VALUE_BEGIN, xml_calls.VALUE_END),
        xml_calls.read_body,
        xml_calls.write_body,
        xml_calls.body_rule,
    ),
}

_SIGNS: dict[ToolFormatName, str] = {
    "qwen3_xml": r"<function=",
    "hermes": r"<tool_call>.{0,20}\{\\?\"name\\?\"",
    "llama3": r"\"parameters\\?\": ",
}


def format_of(template: str) -> ToolFormatName | None:
    """The format in which a chat template asks for calls, or writes past ones."""
    return next((name for name, sign in _SIGNS.items() if re.search(sign, template, re.DOTALL)), None)
