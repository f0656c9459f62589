"""Bounds what JSON decodes to. Decoding holds the interpreter's lock, and an item takes many times its text's size."""

from pathlib import Path

from pdray.protocol.errors import WeightUpdateError

_MAX_FILE_ITEMS = 1 << 20  # a header takes nine for each tensor, and an index one


def most_items(text: str) -> int:
    """Marks within strings count too, so the text may hold fewer."""
    return sum(map(text.count, "[{,"))


def with_few_items(content: bytes | bytearray, path: Path) -> bytes | bytearray:
    """Refuses the JSON of a checkpoint's file if decoding it would silence a node."""
    if sum(map(content.count, b"[{,")) > _MAX_FILE_ITEMS:
        raise WeightUpdateError(f"cannot read {path}: its JSON has over {_MAX_FILE_ITEMS:,} items")
    return content
