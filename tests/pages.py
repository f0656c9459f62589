"""Reads the project's Markdown pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    code: str
    first_line: int
    is_run: bool  # not if the line before its fence is `<!-- not run: REASON -->`


def read(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    text = read(page)
    return [
        Block(match[3], text.count("\n", 0, match.start(3)) + 1, is_run=not match[1])
        for match in _FENCE.finditer(text)
        if match[2] == language
    ]


def prose(page):
    return _FENCE.sub("", read(page))


def section(page, heading):
    """The prose from that heading to the next of any level."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", prose(page), re.MULTILINE | re.DOTALL)[1]


def rows(text):
    """The cells of every table's rows, without the headings."""
    bodies = re.findall(r"^\|[-|]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in line.strip("|").split("|")] for body in bodies for line in body.splitlines()]


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def first_column(text):
    return {span for row in rows(text) for span in code_spans(row[0])}
