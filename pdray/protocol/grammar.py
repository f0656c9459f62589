"""What a caller may ask of the output's form."""

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, get_args

from msgspec import Struct

from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.values import plain, valid_text

MAX_GRAMMAR_CHARS = 1 << 18

GrammarField = Literal["json_schema", "regex", "choices", "ebnf"]
GRAMMAR_FIELDS: tuple[GrammarField, ...] = get_args(GrammarField)

_MAX_PROBLEM_CHARS = 400


class Grammar(Struct, frozen=True):
    field: GrammarField
    text: str  # as the caller gave it, until the client has checked it; in a request, llguidance's Lark
    last_resorts: frozenset[int] = frozenset()  # the stop tokens that may come only where nothing else can


def read_grammar(values: Mapping[str, Any]) -> Grammar | None:
    given = [field for field in GRAMMAR_FIELDS if not _is_off(values[field])]
    if len(given) > 1:
        raise InvalidRequestError(f"{' and '.join(given)} each constrain the whole output; give only one")
    if not given:
        return None
    field, value = given[0], values[given[0]]
    read = {"json_schema": schema_text, "choices": _choices_text}.get(field, _bounded)
    return Grammar(field, read(field, value))


def schema_text(field: str, schema: object) -> str:
    if isinstance(schema, str):
        return _bounded(field, schema)
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(
            f"{field} must be a dict or JSON text, such as a pydantic model's model_json_schema(), not {quote(schema)}"
        )
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} cannot be written as JSON: {error}") from None
    return _bounded(field, text)


def describe_problem(error: str) -> str:
    """One of llguidance's errors, without its dumps of the parser's state and of whole lines of the grammar."""
    if error.startswith("NoExtensionBias"):
        return "no token can continue the text"
    for dump in "\n<non-verbose/>", "\n<backtrace>":
        error = error.partition(dump)[0]
    return error.strip() if len(error) <= _MAX_PROBLEM_CHARS else f"{error[:_MAX_PROBLEM_CHARS]}..."


def _is_off(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)  # as in SGLang


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {quote(value)}")
    return dict(value)


def _choices_text(field: str, value: object) -> str:
    choices = plain(value)
    if not isinstance(choices, Sequence | Set) or isinstance(choices, str | bytes) or not choices:
        raise InvalidRequestError(f"{field} must be a list of at least one string, not {quote(value)}")
    if len(choices) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(
            f"{field} has {len(choices):,} strings; the limit is {MAX_GRAMMAR_CHARS:,} characters"
        )
    return _bounded(field, json.dumps([valid_text(f"each of {field}", each) for each in choices], ensure_ascii=False))


def _bounded(field: str, value: object) -> str:
    if isinstance(value, str) and len(value) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(f"{field} has {len(value):,} characters; the limit is {MAX_GRAMMAR_CHARS:,}")
    return valid_text(field, value)
