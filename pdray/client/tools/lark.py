"""Pieces of a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"


def text_without(*tags: str) -> str:
    """A terminal for any text that holds none of these."""
    banned = "|".join("".join(f"\\x{byte:02x}" for byte in tag.encode()) for tag in tags)
    return f"/(?s:.*)/ & ~/(?s:.*)({banned})(?s:.*)/"
