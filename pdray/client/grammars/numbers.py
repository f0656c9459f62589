"""Mends, or refuses, the numbers in a schema that llguidance would get wrong."""

from typing import Any

from pdray.protocol.errors import InvalidRequestError

_LARGEST_EXACT = 2**53  # it reads every number as a double
_MARGIN, _LARGEST_WITH_MARGIN = 1e-9, 1e6

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def mend_numbers(field: str, root: dict[str, Any]) -> None:
    """In place."""
    unseen: list[Any] = [root]
    while unseen:
        if isinstance(schema := unseen.pop(), list):
            unseen += schema
        elif isinstance(schema, dict):
            _require_exact(field, [schema.get("const"), schema.get("enum")])
            _exclude_whole_bound(schema, "exclusiveMinimum", _MARGIN)
            _exclude_whole_bound(schema, "exclusiveMaximum", -_MARGIN)
            unseen += [schema[keyword] for keyword in _NESTED if keyword in schema]
            unseen += [list(schema[keyword].values()) for keyword in _BY_NAME if isinstance(schema.get(keyword), dict)]


def _exclude_whole_bound(schema: dict[str, Any], keyword: str, margin: float) -> None:
    """It would allow 0 in (0, 0.5], as it does any whole bound that lies within 1 of the other."""
    bound = schema.get(keyword)
    if type(bound) in (int, float) and abs(schema[keyword]) <= _LARGEST_WITH_MARGIN and schema[keyword] % 1 == 0:
        schema[keyword] += margin


def _require_exact(field: str, unseen: list[Any]) -> None:
    while unseen:
        if isinstance(value := unseen.pop(), list | dict):
            unseen += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _LARGEST_EXACT:
            raise InvalidRequestError(f"{field} has a const or enum integer beyond 2**53, which would be rounded")
