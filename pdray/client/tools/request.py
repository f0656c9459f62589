"""The tools that a chat offers, checked."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pdray.protocol.errors import InvalidRequestError, quote, unknown_name

MAX_TOOLS = 1024

Schema = Mapping[str, Any]

_NAME = re.compile(r"[\w.:/-]{1,256}")  # nothing that a format would have to escape
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolUse(NamedTuple):
    """A choice by name is `required`, of that one tool, and once."""

    tools: Mapping[str, Tool] = {}
    choice: Literal["auto", "none", "required"] = "none"
    is_parallel: bool = True

    def is_enforced(self, tool: Tool) -> bool:
        """Whether a grammar holds its arguments to its schema."""
        return self.choice == "required" or tool.is_strict

    @property
    def needs_grammar(self) -> bool:
        return self.choice != "none" and any(map(self.is_enforced, self.tools.values()))


def read_tool_use(given: list[Any], choice: object, is_parallel: bool) -> ToolUse:
    """Takes OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
    if len(given) > MAX_TOOLS:
        raise InvalidRequestError(f"tools has {len(given):,} entries; the limit is {MAX_TOOLS:,}")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError(f"tools has two functions named {quote(tool.name)}")
    match choice:
        case None | "auto":
            return ToolUse(tools, "auto" if tools else "none", is_parallel)
        case "none":
            return ToolUse(tools)
        case "required" | {"type": "function"} if not tools:
            raise InvalidRequestError(f"tool_choice cannot be {quote(choice)} without tools")
        case "required":
            return ToolUse(tools, "required", is_parallel)
        case {"type": "function", "function": {"name": str() as name}}:
            if name not in tools:
                raise InvalidRequestError(unknown_name("function in tool_choice", name, tools))
            return ToolUse({name: tools[name]}, "required", is_parallel=False)
    named = '{"type": "function", "function": {"name": ...}}'
    raise InvalidRequestError(f"tool_choice must be auto, none, required or {named}, not {quote(choice)}")


def _read_tool(entry: object, field: str) -> Tool:
    match entry:
        case {"type": "function", "function": {"name": str() as name} as function}:
            parameters, is_strict = function.get("parameters"), function.get("strict")
        case _:
            shape = '{"type": "function", "function": {"name": ...}}'
            raise InvalidRequestError(f"{field} must be like {shape}, not {quote(entry)}")
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{field}'s name must be 1 to 256 letters, digits and any of _ . : / -, not {quote(name)}"
        )
    if not isinstance(is_strict, bool | None):
        raise InvalidRequestError(f"{field}'s strict must be true or false, not {quote(is_strict)}")
    schema = _NO_ARGUMENTS if parameters in (None, {}) else parameters
    if not (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
    ):
        raise InvalidRequestError(f"{field}'s parameters must be the JSON schema of an object, not {quote(schema)}")
    return Tool(name, schema | {"type": "object"}, bool(is_strict))
