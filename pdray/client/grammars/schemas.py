"""Mends, or refuses, the parts of a JSON schema that llguidance would let an output break."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pdray.client.grammars.numbers import mend_bounds, require_exact
from pdray.protocol.errors import InvalidRequestError, quote

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_USUAL_POINTER = re.compile(r"(/(\$defs|definitions|properties)/[^/]*)*")
_NEEDS_U_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAYS = [  # its own dates have the year 0, and 29 February in every year
    {"pattern": rf"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"},
    {"pattern": "^0{0,3}[1-9]"},
]


def mend_schema(field: str, root: dict[str, Any]) -> dict[str, str]:
    """In place. Returns the options of llguidance's that it needs."""
    needs_u_escapes = False
    for schema in list(_subschemas(field, root)):
        for value in _scalars([schema.get("const"), schema.get("enum")]):
            require_exact(field, value)
            needs_u_escapes |= isinstance(value, str) and bool(_NEEDS_U_ESCAPE.search(value))
        _require_countable(field, schema)
        patterns = schema.get("patternProperties")
        for pattern in schema.get("pattern"), *(patterns if isinstance(patterns, dict) else ()):
            if isinstance(pattern, str):
                require_whole_escapes(f"a pattern in {field}", pattern)
        beside = mend_bounds(schema) + _REAL_DAYS * (schema.get("format") in ("date", "date-time"))
        if beside and isinstance(schema.setdefault("allOf", []), list):
            schema["allOf"] += beside
    # With \u, a further property could spell a declared one's name, and so replace its value.
    return {} if needs_u_escapes else {"json_allowed_escapes": 'nrbtf\\"'}


def require_whole_escapes(field: str, regex: str) -> None:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise InvalidRequestError(f"{field} ends in a backslash that escapes nothing; write two to match one")


def _require_countable(field: str, schema: dict[str, Any]) -> None:
    least, required = schema.get("minProperties"), schema.get("required")
    num_required = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > num_required + 1:
        raise InvalidRequestError(
            f"{field} has a minProperties over 1 more than its required properties, which a repeated name would meet"
        )


def _subschemas(field: str, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each once, wherever a `$ref` may have put it."""
    unseen: list[tuple[Any, dict[str, Any]]] = [(root, root)]  # each with the schema that its `#` means
    seen = set()
    while unseen:
        schema, base = unseen.pop()
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        if isinstance(schema, list):
            unseen += [(each, base) for each in schema]
        elif isinstance(schema, dict):
            yield schema
            base = _base_within(schema, base)
            unseen += [(schema[keyword], base) for keyword in _NESTED if keyword in schema]
            for keyword in _BY_NAME:
                if isinstance(named := schema.get(keyword), dict):
                    unseen += [(each, base) for each in named.values()]
            if isinstance(reference := schema.get("$ref"), str):
                unseen.append(_follow(field, reference, base))


def _base_within(schema: object, base: dict[str, Any]) -> dict[str, Any]:
    has_id = isinstance(schema, dict) and isinstance(schema.get("$id"), str) and not schema["$id"].startswith("#")
    return schema if isinstance(schema, dict) and has_id else base


def _follow(field: str, reference: str, base: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Finds nothing where the target is among the usual keywords anyway, or where llguidance will find none."""
    document, _, pointer = reference.partition("#")
    if not (pointer := unquote(pointer)).startswith("/"):
        return None, base
    if document and document != base.get("$id"):
        if _USUAL_POINTER.fullmatch(pointer):
            return None, base
        raise InvalidRequestError(f"{field} has the $ref {quote(reference)}; into another $id, point only at $defs")
    target: Any = base
    for step in pointer.split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if re.fullmatch(r"\+?[0-9]{1,9}", step) and int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        base = _base_within(target, base)
    return target, base


def _scalars(unseen: list[Any]) -> Iterator[object]:
    while unseen:
        if isinstance(value := unseen.pop(), list | dict):
            unseen += value.values() if isinstance(value, dict) else value
        else:
            yield value
