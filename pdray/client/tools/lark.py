"""Pieces of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.grammar import MAX_GRAMMAR_CHARS


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def bounded(rules: Iterable[str]) -> list[str]:
    """Stops at the limit, since each argument's rule repeats its tool's definitions."""
    taken, size = [], 0
    for rule in rules:
        if (size := size + len(rule)) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"the grammar of tools has over {MAX_GRAMMAR_CHARS:,} characters, the limit")
        taken.append(rule)
    return taken


def text_without(tag: str) -> str:
    """A terminal for any text that does not hold the tag."""
    banned = "".join(f"\\x{byte:02x}" for byte in tag.encode())
    return f"/(?s:.*)/ & ~/(?s:.*)({banned})(?s:.*)/"
