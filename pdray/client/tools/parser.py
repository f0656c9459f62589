"""Splits a reply into its reasoning, its text and its calls, as it comes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from pdray.client.tools.formats import ToolFormat
from pdray.client.tools.request import Call, ToolUse

THINK, END_THINK = "<think>", "</think>"


class ReplyRules(NamedTuple):
    """How to read the replies to one chat."""

    use: ToolUse = ToolUse()
    format: ToolFormat | None = None  # None if calls are not looked for
    may_reason: bool = True
    is_reasoning: bool = False  # the prompt has opened it


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Gives out only what no later text can change, so the parts are the same however the text is split.

    So a call comes out whole, once it has closed. Whitespace around reasoning and calls is dropped.
    """

    def __init__(self, rules: ReplyRules) -> None:
        self.num_calls = 0
        self.answer_start = 0  # in the whole text: where the reasoning and the space after it end
        self._rules = rules
        self._text = ""  # not yet given out
        self._num_read = 0
        self._state: Callable[[Parts, bool], bool] = self._at_reasoning if rules.is_reasoning else self._at_start
        self._is_stopped = self._has_content = self._follows_call = self._is_quoted = False
        self._body_start = self._scanned = 0

    def read(self, text: str, finish: str | None = None) -> Parts:
        """`finish` comes with the last text. Only after a `stop` may a call lack its closing tag."""
        self._text += text
        self._num_read += len(text)
        self._is_stopped, parts = finish == "stop", Parts()
        while self._state(parts, finish is not None):
            pass
        return parts

    # Each state takes what it can, and returns whether another should go on.

    def _at_start(self, parts: Parts, final: bool) -> bool:
        opening = self._text.lstrip()
        if self._rules.may_reason and opening.startswith(THINK):
            self._text = opening.removeprefix(THINK)
            return self._go(self._at_reasoning)
        if self._rules.may_reason and THINK.startswith(opening) and not final:
            return False
        return self._go(self._at_answer)

    def _at_reasoning(self, parts: Parts, final: bool) -> bool:
        self._text, self.answer_start = self._text.lstrip(), self._num_read
        return bool(self._text) and self._go(self._in_reasoning)

    def _in_reasoning(self, parts: Parts, final: bool) -> bool:
        reasoning, found, rest = self._text.partition(END_THINK)
        sure = (reasoning if found or final else _before_partial(reasoning, END_THINK)).rstrip()
        parts.reasoning += sure
        self._text, self.answer_start = rest if found else self._text[len(sure) :], self._num_read
        return bool(found) and self._go(self._after_reasoning)

    def _after_reasoning(self, parts: Parts, final: bool) -> bool:
        self._text = self._text.lstrip("\n")  # an answer may begin with indented code
        self.answer_start = self._num_read - len(self._text)
        return bool(self._text) and self._go(self._at_answer)

    def _at_answer(self, parts: Parts, final: bool) -> bool:
        if (form := self._rules.format) is None:
            return self._go(self._in_plain_text)
        if form.closer:
            return self._go(self._in_text)
        opening = self._text.lstrip()
        if opening.startswith(("{", form.opener)):
            return self._go(self._in_bare_call)
        return (final or not form.opener.startswith(opening)) and self._go(self._in_plain_text)

    def _in_plain_text(self, parts: Parts, final: bool) -> bool:
        self._give_text(parts, len(self._text))
        return False

    def _in_text(self, parts: Parts, final: bool) -> bool:
        opener = self._format.opener
        before, found, _ = self._text.partition(opener)
        if final and not found and (before.strip() or not self._follows_call):
            return self._go(self._in_plain_text)
        sure = len((before if found else _before_partial(before, opener)).rstrip())
        self._give_text(parts, sure)
        self._body_start = self._scanned = len(before) - sure + len(opener)
        return bool(found) and self._go(self._in_call)

    def _in_call(self, parts: Parts, final: bool) -> bool:
        end = self._find_closer()
        if end is None and not final:
            return False
        body = self._text[self._body_start : end]
        call = self._format.read_body(body, self._rules.use) if end is not None or self._is_stopped else None
        self._give_call(parts, call, len(self._text) if end is None else end + len(self._format.closer))
        return self._go(self._in_text)

    def _in_bare_call(self, parts: Parts, final: bool) -> bool:
        if final:
            body = self._text.lstrip().removeprefix(self._format.opener)
            call = self._format.read_body(body, self._rules.use) if self._is_stopped else None
            self._give_call(parts, call, len(self._text))
        return False

    def _find_closer(self) -> int | None:
        """Goes on from where it left off, so a long call is scanned once."""
        closer, (begin, end, _) = self._format.closer, self._format.quoting
        outside, inside = _marks_of(self._format)
        while match := (inside if self._is_quoted else outside).search(self._text, self._scanned):
            self._scanned = match.end()
            if match[0] == closer:
                return match.start()
            self._is_quoted = not self._is_quoted or match[0] != end
        self._scanned = max(self._scanned, len(self._text) - max(map(len, (closer, begin, end))))
        return None

    def _give_call(self, parts: Parts, call: Call | None, end: int) -> None:
        if call is None or (self.num_calls and not self._rules.use.is_parallel):
            self._give_text(parts, end)
            return
        parts.calls.append(call)
        self.num_calls += 1
        self._text, self._follows_call = self._text[end:], True

    def _give_text(self, parts: Parts, end: int) -> None:
        text, self._text = self._text[:end], self._text[end:]
        if text:
            # Between two texts, the space after a call stays, or they would run together.
            parts.content += text.lstrip() if self._follows_call and not self._has_content else text
            self._has_content, self._follows_call = True, False

    def _go(self, state: Callable[[Parts, bool], bool]) -> bool:
        self._state = state
        return True

    @property
    def _format(self) -> ToolFormat:
        assert self._rules.format is not None
        return self._rules.format


@cache
def _marks_of(form: ToolFormat) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """What matters in a call outside its quoted values, and inside them."""
    begin, end, escape = form.quoting
    outside = re.compile(f"{re.escape(form.closer)}|{re.escape(begin)}")
    return outside, re.compile(re.escape(end) + (f"|{escape}" if escape else ""), re.DOTALL)


def _before_partial(text: str, tag: str) -> str:
    """Without an ending that could yet become the tag, whose first character comes only once in it."""
    start = text.rfind(tag[0], -len(tag))
    return text[:start] if start >= 0 and tag.startswith(text[start:]) else text
