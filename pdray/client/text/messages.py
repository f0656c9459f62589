"""Brings the messages of OpenAI's API into the plain form that chat templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pdray.protocol.errors import InvalidRequestError, quote

Message = Mapping[str, Any]


def plain_messages(messages: Sequence[Message], *, knows_developer: bool) -> list[dict[str, Any]]:
    """Each has one string as its content, objects as its calls' arguments, and no null."""
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least 1 message")
    roles = {"function": "tool"} | ({} if knows_developer else {"developer": "system"})
    return [_plain_message(message, roles, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: Message, roles: Mapping[str, str], field: str) -> dict[str, Any]:
    plain = {name: value for name, value in message.items() if value is not None}
    if not isinstance(role := plain.get("role"), str):
        raise InvalidRequestError(f"{field}.role must be a string")
    if "audio" in plain:
        raise InvalidRequestError(f"{field}.audio is not supported; the model takes only text")
    texts = (
        _text_of(plain.get("content", ""), f"{field}.content"),
        _text_of(plain.pop("refusal", ""), f"{field}.refusal"),
    )
    plain |= {"role": roles.get(role, role), "content": "\n".join(filter(None, texts))}

    if not isinstance(calls := plain.pop("tool_calls", []), list):
        raise InvalidRequestError(f"{field}.tool_calls must be a list, not {quote(calls)}")
    calls = [_plain_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if "function_call" in plain:
        calls.append(
            _plain_call({"type": "function", "function": plain.pop("function_call")}, f"{field}.function_call")
        )
    return plain | {"tool_calls": calls} if calls else plain  # to some templates, even an empty list means a call


def _text_of(content: object, field: str) -> str:
    match content:
        case str():
            return content
        case list():
            return "\n".join(_text_of_part(part, field) for part in content)
    raise InvalidRequestError(f"{field} must be a string or a list of parts, not {quote(content)}")


def _text_of_part(part: object, field: str) -> str:
    match part:
        case {"type": "text", "text": str() as text} | {"type": "refusal", "refusal": str() as text}:
            return text
    kind = part.get("type") if isinstance(part, dict) else part
    raise InvalidRequestError(f"{field} may hold only parts of type 'text' with their text, not {quote(kind)}")


def _plain_call(call: object, field: str) -> dict[str, Any]:
    fields: dict[str, Any] = dict(call) if isinstance(call, dict) else {}
    match fields:
        case {"function": {"name": str()}}:
            function = fields["function"]
            return fields | {"function": function | {"arguments": _arguments(function.get("arguments"))}}
        case {"custom": {"name": str() as name, "input": str() as text}}:
            del fields["custom"]
            return fields | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
        case {"name": str()}:  # templates take this shorter form too
            fields.pop("function", None)
            return fields | {"arguments": _arguments(fields.get("arguments"))}
    raise InvalidRequestError(f"{field} must give a function's name and arguments, not {quote(call)}")


def _arguments(given: object) -> object:
    """What a model wrote may be no JSON, and then stays as it is."""
    if given is None or given == "":
        return {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, dict | list) else given
