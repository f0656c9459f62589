"""Turns a sample's tokens into text as they come."""

from codecs import utf_8_decode
from copy import copy

from pdray.client.text.stop_strings import StopScanner, matcher_for
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.validation import TextRules


class Utf8Reader:
    """Holds back only the bytes of a character that may yet be completed, which are three at most."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held = b""

    def read(self, data: bytes, final: bool = False) -> str:
        data = self._held + data
        text, used = utf_8_decode(data, "replace", final)
        self._held = data[used:]
        return text


class Detokenizer:
    """Works token by token, so the text is the same however the tokens were batched on their way here."""

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._bytes_of, self._keep_stop = vocabulary.bytes_of, rules.keep_stop
        self._skipped = vocabulary.special_ids if rules.skip_special_tokens else frozenset()
        self._reader = Utf8Reader()
        self._scanners = [StopScanner(matcher_for(rules.stop))] if rules.stop else []
        self._text = ""  # not yet taken

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if it does. No token may follow that one."""
        if token not in self._skipped:
            self._text += (text := self._reader.read(self._bytes_of(token)))
            return self._cut_at_stop(self._scanners, text, shown=True, may_stop=may_stop) if self._scanners else None
        # A stop string counts in the text as it is shown, and also with its special tokens, as in transformers.
        if len(self._scanners) == 1:
            self._scanners.append(copy(self._scanners[0]))
        text = self._bytes_of(token).decode(errors="replace")
        return self._cut_at_stop(self._scanners[1:], text, shown=False, may_stop=may_stop)

    def take(self, *, final: bool) -> str:
        """The new text, less any ending that could yet become a character or a stop string."""
        text, self._text = self._text, ""
        if final:
            return text + self._reader.read(b"", final=True)
        if self._scanners:
            cut = len(text) - max(scanner.num_held for scanner in self._scanners)
            text, self._text = text[:cut], text[cut:]
        return text

    def _cut_at_stop(self, scanners: list[StopScanner], text: str, *, shown: bool, may_stop: bool) -> str | None:
        matches = [match for scanner in scanners if (match := scanner.feed(text, shown=shown, may_stop=may_stop))]
        if not matches:
            return None
        first = max(matches, key=lambda match: match.from_start)
        self._text = self._text[: len(self._text) - (first.from_end if self._keep_stop else first.from_start)]
        self._reader = Utf8Reader()
        return first.stop
