"""A queue of sequences in order of priority, then of standing, then of arrival."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from pdray.core.scheduling.sequence import Sequence, arrival_of
from pdray.policies.ordering import MOST_PASSES, Standing

S = TypeVar("S", bound=Sequence)

Position = tuple[int, Standing, int]


def position_of(sequence: Sequence) -> Position:
    return sequence.priority, sequence.standing, sequence.arrival


class RequestQueue(Generic[S]):
    """A sequence that waits for some `key` to be ready steps aside, and later gets its old place back."""

    def __init__(self) -> None:
        self._ready: list[S] = []
        self._parked: dict[Any, dict[S, None]] = {}
        self._waits_for: dict[S, Hashable] = {}
        self._positions: dict[S, Position] = {}  # by which `_ready` is sorted
        self._num_passes = 0

    def __len__(self) -> int:
        return len(self._ready) + len(self._waits_for)

    def __iter__(self) -> Iterator[S]:
        return iter([*self._ready, *self._waits_for])

    @property
    def num_parked(self) -> int:
        return len(self._waits_for)

    @property
    def tail(self) -> S | None:
        return self._ready[-1] if self._ready else None

    @property
    def ready(self) -> Iterator[S]:
        """Those that are not parked, in order. The queue must not change meanwhile."""
        return iter(self._ready)

    @property
    def head(self) -> S | None:
        return self._ready[0] if self._ready else None

    def count_parked_before(self, sequence: S) -> int:
        """Those that wait for one key count as having come with the first of them."""
        groups = (group for group in self._parked.values() if group)
        return sum(len(group) for group in groups if position_of(next(iter(group))) < position_of(sequence))

    def add(self, sequence: S) -> None:
        self._positions[sequence] = position_of(sequence)
        insort(self._ready, sequence, key=self._positions.__getitem__)

    def remove(self, sequence: S) -> None:
        if sequence in self._waits_for:
            del self._parked[self._waits_for.pop(sequence)][sequence]
        else:
            index = bisect_left(self._ready, self._positions[sequence], key=self._positions.__getitem__)
            del self._ready[index], self._positions[sequence]

    def reorder(self, sequence: S) -> None:
        """Its priority or its standing has changed."""
        if sequence in self._positions:
            self.remove(sequence)
            self.add(sequence)

    def note_start(self, started: S) -> None:
        """Now and then the oldest of those that priority holds back is promoted, so that none starves."""
        is_passing = bool(self._ready) and self._ready[-1].priority > started.priority
        self._num_passes = self._num_passes + 1 if is_passing else 0
        if self._num_passes == MOST_PASSES:
            self._num_passes = 0
            oldest = min((each for each in self._ready if each.priority > started.priority), key=arrival_of)
            if oldest.arrival < started.arrival:
                oldest.priority = started.priority
                self.reorder(oldest)

    def park(self, sequence: S, key: Hashable) -> None:
        self.remove(sequence)
        self._waits_for[sequence] = key
        self._parked.setdefault(key, {})[sequence] = None

    def wake(self, is_pending: Callable[[Any], bool]) -> None:
        for key in [key for key in self._parked if not is_pending(key)]:
            for sequence in self._parked.pop(key):
                del self._waits_for[sequence]
                self.add(sequence)
