"""Finds stop strings in text that comes in pieces."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ahocorasick_rs import AhoCorasick, Implementation, MatchKind


class StopMatcher:
    """What is worked out once for a set of stop strings, and shared by every sample that has them."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._sorted = stops, sorted(stops)
        self._initials = {stop[0] for stop in stops}
        # The default, a DFA, takes hundreds of megabytes for long strings.
        self._automaton = AhoCorasick(stops, MatchKind.LeftmostFirst, False, Implementation.ContiguousNFA)

    def find(self, text: str, old_length: int) -> tuple[int, str] | None:
        """The first stop string that ends after `old_length`, with its start."""
        if not self._automaton.find_matches_as_indexes(text):
            return None
        # One that ended earlier, before `min_new_tokens`, does not count, and can hide a later one from the automaton.
        starts = [(text.find(stop, max(0, old_length - len(stop) + 1)), stop) for stop in self._stops]
        return min((found for found in starts if found[0] >= 0), key=lambda found: found[0], default=None)

    def start_of_partial(self, text: str) -> int:
        """Where the longest ending that could yet become a stop string starts."""
        for start, character in enumerate(text):
            if character in self._initials:
                ending = text[start:]
                place = bisect_right(self._sorted, ending)
                if place < len(self._sorted) and self._sorted[place].startswith(ending):
                    return start
        return len(text)


matcher_for = lru_cache(maxsize=8)(StopMatcher)


class StopMatch(NamedTuple):
    """Its place is counted back from the end of the text that is shown."""

    stop: str
    from_start: int
    from_end: int


@dataclass(slots=True)
class StopScanner:
    """Follows one text. It keeps only a partial match, whose start never moves back, so the work is linear."""

    matcher: StopMatcher
    _partial: str = ""
    _shown: bytes = b""  # 1 for each character of the partial match that is shown, and 0 for the others

    @property
    def num_held(self) -> int:
        return self._shown.count(1)

    def feed(self, text: str, *, shown: bool, may_stop: bool) -> StopMatch | None:
        whole, marks = self._partial + text, self._shown + bytes([shown]) * len(text)
        if may_stop and (found := self.matcher.find(whole, len(self._partial))):
            start, stop = found
            return StopMatch(stop, marks.count(1, start), marks.count(1, start + len(stop)))
        start = self.matcher.start_of_partial(whole)
        self._partial, self._shown = whole[start:], marks[start:]
        return None
