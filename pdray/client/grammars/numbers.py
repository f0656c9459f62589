"""Mends, or refuses, the numbers in a schema that llguidance would get wrong."""

import math
import operator
from decimal import Decimal
from typing import Any

from pdray.protocol.errors import InvalidRequestError

_LARGEST_EXACT = 2**53  # it reads every number as a double
_LARGEST_BOUND = 2**64  # it refuses any beyond
_NEAREST_TO_ZERO = 1e-30  # each digit costs it a level of nesting

_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def require_exact(field: str, value: object) -> None:
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT:
        raise InvalidRequestError(f"{field} has a const or enum integer beyond 2**53, which would be rounded")


def mend_bounds(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """In place. Returns the schemas that must apply beside this one."""
    bounds = {
        keyword: bound
        for keyword in _BOUNDS
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) < _LARGEST_BOUND
        if not isinstance(bound, bool)
    }
    for keyword, bound in bounds.items():
        schema[keyword] = _moved_inwards(keyword, bound)
    shorter = {number for bound in bounds.values() for number in _cut_short(bound)}
    allowed = sorted(each for each in shorter if all(_BOUNDS[keyword](each, bounds[keyword]) for keyword in bounds))
    if not allowed or schema.get("type") == "integer":
        return []
    # It takes no number whose digits stop partway through a bound's, such as 0.9 below 0.95, unless that is named.
    return [{"anyOf": [{keyword: schema[keyword] for keyword in bounds}, {"enum": allowed}]}]


def _moved_inwards(keyword: str, bound: float) -> float:
    inwards = 1 if keyword.endswith("inimum") else -1
    if abs(bound) >= _LARGEST_EXACT:  # where neither the bound nor its next integer need be a double
        is_inside = _BOUNDS[keyword](float(bound), bound)
        return bound if is_inside else int(math.nextafter(bound, inwards * math.inf))
    if keyword.startswith("exclusive") and bound % 1 == 0 and 0 <= bound * inwards < _LARGEST_EXACT / 2:
        # It would allow 0 in (0, 0.5], as it does any whole bound whose digits begin the other's.
        return bound + inwards * (min(4 * math.ulp(bound), 0.5) if bound else _NEAREST_TO_ZERO)
    return bound


def _cut_short(bound: float) -> list[float]:
    """Each fraction that its digits begin with, itself included."""
    whole, _, fraction = f"{Decimal(repr(bound)):f}".partition(".")
    return [float(f"{whole}.{fraction[: place + 1]}") for place, digit in enumerate(fraction) if digit != "0"]
