"""The rule for a request's fields: each is honoured, or refused by name, or listed as a hint that changes nothing."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from fastapi import Request
from msgspec import Struct

from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.server.json_body import read_json


class Body(Struct, kw_only=True):
    """A route's fields, in its body or its query. Null means the default. Any other field is refused."""

    hints: ClassVar[tuple[str, ...]] = ()
    """Ignored, whatever they hold."""
    unsupported: ClassVar[tuple[str, ...]] = ()
    """The dialect's features that we lack. Clients send them switched off, so they may be false or empty."""
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """More features that we lack, each with the values that ask for what we do anyway."""
    equivalents: ClassVar[Mapping[str, str]] = {}
    """What to use in place of a field that is refused."""
    lists: ClassVar[tuple[str, ...]] = ()
    """In a query, these are given once for each item."""


B = TypeVar("B", bound=Body)


async def read_body(request: Request, shape: type[B]) -> B:
    return parse(await read_fields(request, shape), shape)


async def read_fields(request: Request, shape: type[Body]) -> dict[str, Any]:
    fields = await read_json(request)
    for name, value in request.query_params.multi_items():
        given = request.query_params.getlist(name) if name in shape.lists else value
        if fields.setdefault(name, given) != given and name not in shape.hints:
            raise InvalidRequestError(f"{quote(name)} is given twice; give it once, in the query or in the body")
    return fields


def parse(fields: Mapping[str, Any], shape: type[B]) -> B:
    honoured = {name: fields[name] for name in shape.__struct_fields__ if fields.get(name) is not None}
    for name, value in fields.items():
        if not (value is None or name in honoured or _asks_for_nothing(name, value, shape)):
            raise InvalidRequestError(_refusal(name, value, shape))
    try:
        return msgspec.convert(honoured, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(str(error)[:500]) from None


def _asks_for_nothing(name: str, value: object, shape: type[Body]) -> bool:
    if name in shape.unsupported:
        items = value if isinstance(value, list) else [value]  # a batch may have one for each prompt
        return len(items) <= HTTP_BUDGET.samples and all(item is False or item in (None, "", [], {}) for item in items)
    return name in shape.hints or value in shape.harmless.get(name, ())


def _refusal(name: str, value: object, shape: type[Body]) -> str:
    if name in shape.unsupported or name in shape.harmless:
        problem = f"{name} is not supported, so it cannot be {quote(value)}"
    elif name in shape.equivalents:
        problem = f"{name} is not a field of this route"
    elif shape.__struct_fields__:
        return unknown_name("field", name, shape.__struct_fields__)
    else:
        return f"unknown field {quote(name)}; this route takes none"
    return f"{problem}; use {shape.equivalents[name]}" if name in shape.equivalents else problem
