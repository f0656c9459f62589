"""Checks one value that a caller gave. Nothing is coerced, except that NumPy's and torch's scalars count as plain."""

import math
from numbers import Integral, Real
from typing import Any

from pdray.protocol.errors import InvalidRequestError, quote

MAX_TEXT_FIELD_CHARS = 1024


def plain(value: object) -> Any:
    """The Python values of an array, a tensor or one of their scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def integer(field: str, value: object, low: int, high: float) -> int:
    given = plain(value)
    whole = isinstance(given, Integral) or (isinstance(given, float) and given.is_integer())
    if whole and not isinstance(given, bool) and low <= int(given) <= high:
        return int(given)
    limit = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
    raise InvalidRequestError(f"{field} must be an integer {limit}, not {quote(value)}")


def number(field: str, value: object, low: float, high: float, *, above_low: bool = False) -> float:
    given = plain(value)
    real = isinstance(given, Real) and not isinstance(given, bool)
    # Written so that NaN, which fails every comparison, is refused.
    if real and low <= given <= high and not (above_low and given == low):
        return float(given)
    interval = f"{'(' if above_low else '['}{low:g}, {high:g}]"
    raise InvalidRequestError(f"{field} must be a number in {interval}, not {quote(value)}")


def flag(field: str, value: object) -> bool:
    if not isinstance(given := plain(value), bool):
        raise InvalidRequestError(f"{field} must be true or false, not {quote(value)}")
    return given


def valid_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{field} must be a string, not {quote(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{field} is not valid Unicode at character {error.start}") from None
    return str.__str__(value)  # a subclass, such as NumPy's, could not be stored


def short_text(field: str, value: object) -> str:
    text = valid_text(field, value)
    if len(text) > MAX_TEXT_FIELD_CHARS:
        raise InvalidRequestError(f"{field} has {len(text):,} characters; the limit is {MAX_TEXT_FIELD_CHARS:,}")
    return text
