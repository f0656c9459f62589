"""Finds where a sample's latest tokens have appeared before, in its prompt or in its group's output."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from pdray.core.scheduling.prompt import Prompt
from pdray.core.scheduling.sequence import Sequence
from pdray.policies.speculation import LONGEST_MATCH

_ORDERS = 5, 2  # the lengths of the runs of tokens that are indexed
_TOKENS_AT_ONCE = 4096  # a millisecond or two
_OWN_TOKENS_AT_ONCE = 64  # for each sample besides, so that its latest never wait for another's prompt
_ENDED_KEPT = 16  # texts of a group's ended samples
_OFFSET_BITS = 28


@dataclass(eq=False, slots=True)
class Text:
    number: int
    tokens: "array[int]"  # a list would keep ten times the bytes, for as long as the group's last sample runs
    num_indexed: int = 0  # the runs that precede each of these tokens are in the table


class Occurrence(NamedTuple):
    """The `length` tokens before `offset` are a sample's latest."""

    text: Text
    offset: int
    length: int


@dataclass(eq=False, slots=True)
class _GroupTexts:
    prompt: Text
    texts: dict[int, Text]
    ended: deque[Text] = field(default_factory=deque)
    unindexed: list[Text] = field(default_factory=list)  # of those
    num_members: int = 0


class SuffixIndex:
    """One hash table of fixed size says where each short run of tokens last appeared. A newer run may overwrite it.

    A place is believed only if it is in the sample's own group, and its tokens do match. So no entry is ever removed.
    Tokens are indexed only when a search needs them.
    """

    def __init__(self, num_tokens: int) -> None:
        size = 1 << min(max(2 * len(_ORDERS) * num_tokens, 1).bit_length(), 22)
        self._table, self._mask = array("q", bytes(8 * size)), size - 1
        self._groups: dict[Prompt, _GroupTexts] = {}
        self._texts: dict[Sequence, Text] = {}
        self._num_texts = 0

    def __len__(self) -> int:
        return len(self._groups) + len(self._texts)

    def add(self, sequence: Sequence) -> None:
        if (group := self._groups.get(sequence.prompt)) is None:
            prompt = self._new_text(sequence.prompt.tokens)
            group = self._groups[sequence.prompt] = _GroupTexts(prompt, {prompt.number: prompt})
        group.num_members += 1

    def remove(self, sequence: Sequence) -> None:
        """Its text stays for the rest of its group."""
        group = self._groups[sequence.prompt]
        group.num_members -= 1
        if not group.num_members:
            del self._groups[sequence.prompt]
        elif sequence.output or sequence in self._texts:
            group.ended.append(text := self._text_of(sequence))
            group.unindexed = [*group.unindexed[1 - _ENDED_KEPT :], text]
            if len(group.ended) > _ENDED_KEPT:
                del group.texts[group.ended.popleft().number]
        self._texts.pop(sequence, None)

    def catch_up(self, sequences: list[Sequence]) -> None:
        """Comes before `find`. A long text is indexed over several calls."""
        budget = _TOKENS_AT_ONCE
        for sequence in sequences:
            group = self._groups[sequence.prompt]
            budget -= self._index(group, group.prompt, budget)
            if group.unindexed:
                budget -= self._index(group, ended := group.unindexed[-1], budget)
                if ended.num_indexed == len(ended.tokens):
                    group.unindexed.pop()
            count = self._index(group, self._text_of(sequence), _OWN_TOKENS_AT_ONCE + budget)
            budget -= max(0, count - _OWN_TOKENS_AT_ONCE)

    def find(self, sequence: Sequence, known: Occurrence | None) -> Occurrence | None:
        """The longest match that something follows. `known` is one that the caller has, which wins a tie."""
        group, latest = self._groups[sequence.prompt], self._texts[sequence].tokens
        best = known if known and known.offset < len(known.text.tokens) else None
        for order in _ORDERS:
            if best and best.length >= LONGEST_MATCH:
                break
            place = self._table[hash((group.prompt.number, *latest[-order:])) & self._mask]
            if text := group.texts.get(place >> _OFFSET_BITS):
                offset = place & (1 << _OFFSET_BITS) - 1
                length = _common_suffix(text.tokens, offset, latest)
                if length >= order and length > (best.length if best else 0):
                    best = Occurrence(text, offset, length)
        return best

    def continuation(self, sequence: Sequence, source: Occurrence, count: int) -> list[int]:
        tokens = source.text.tokens[source.offset : source.offset + count].tolist()
        if source.text is self._texts[sequence]:  # so what it has reached is a loop, which may go round again
            return (tokens * -(-count // len(tokens)))[:count]
        return tokens

    def _new_text(self, tokens: list[int], num_indexed: int = 0) -> Text:
        self._num_texts += 1
        return Text(self._num_texts, array("I", tokens), num_indexed)

    def _text_of(self, sequence: Sequence) -> Text:
        """The end of its prompt, and then its output."""
        opening = min(LONGEST_MATCH, len(sequence.prompt.tokens))
        if (text := self._texts.get(sequence)) is None:
            text = self._texts[sequence] = self._new_text(sequence.prompt.tokens[-opening:], opening)
            self._groups[sequence.prompt].texts[text.number] = text
        text.tokens.fromlist(sequence.output[len(text.tokens) - opening :])
        return text

    def _index(self, group: _GroupTexts, text: Text, most: int) -> int:
        """Returns how many more of its tokens that took in."""
        if not (count := min(most, len(text.tokens) - text.num_indexed)):
            return 0
        end = text.num_indexed + count
        table, mask, tokens, base = self._table, self._mask, text.tokens, text.number << _OFFSET_BITS
        for order in _ORDERS:
            if (first := max(text.num_indexed, order)) < end:
                columns = (tokens[first - back : end - back] for back in range(order, 0, -1))
                for place, key in enumerate(map(hash, zip(repeat(group.prompt.number), *columns)), base + first):
                    table[key & mask] = place
        text.num_indexed = end
        return count


def _common_suffix(tokens: "array[int]", end: int, latest: "array[int]") -> int:
    most = min(end, len(latest), LONGEST_MATCH)
    return next((back for back in range(most) if tokens[end - 1 - back] != latest[-1 - back]), most)
