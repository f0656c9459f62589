"""Writes each kind of constraint in llguidance's Lark."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from pdray.client.grammars.schemas import mend_schema, require_whole_escapes
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.grammar import Grammar, schema_text

MAX_WHITESPACE = 32  # characters in a row, between the parts of a JSON value

_TEMPERATURE = re.compile(r"(?m)^[ \t]*[?!]?[\w-]+[ \t]*\[[^\[\]\n]*\btemperature\s*=")


def json_rule(schema: Mapping[str, object] | str, field: str = "json_schema") -> str:
    """The Lark expression, on one line, for JSON that fits a schema and cannot run on in whitespace."""
    try:
        parsed = json.loads(schema_text(field, schema))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError(f"{field} must be a JSON object, not {quote(parsed)}")
    if "x-guidance" in parsed:
        raise InvalidRequestError(f"{field} may not hold x-guidance; to set llguidance's options, use %json in ebnf")
    options = mend_schema(field, parsed) | {"whitespace_pattern": rf"[\x20\x0A\x09]{{1,{MAX_WHITESPACE}}}"}
    return f"%json {schema_text(field, parsed | {'x-guidance': options})}"


def to_lark(grammar: Grammar) -> str:
    """An `ebnf` stays as it is, and so may yet be GBNF."""
    match grammar.field:
        case "json_schema":
            return f"start: {json_rule(grammar.text)}"
        case "regex":
            require_whole_escapes("regex", grammar.text)
            return f"start: /{regex_to_lark(grammar.text, '')}/"
        case "choices":
            # As one terminal they are one regular expression, where a rule would be a parser state for each.
            return f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(each) for each in json.loads(grammar.text))}"
        case "ebnf":
            if _TEMPERATURE.search(grammar.text):
                raise InvalidRequestError("ebnf sets a rule's temperature, which is not supported")
            return grammar.text
