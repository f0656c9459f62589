"""A queue of sequences in order of arrival."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from pdray.core.scheduling.sequence import Sequence, arrival_of

S = TypeVar("S", bound=Sequence)


class RequestQueue(Generic[S]):
    """A sequence that waits for some `key` to be ready steps aside, and later gets its old place back."""

    def __init__(self) -> None:
        self._ready: list[S] = []
        self._parked: dict[Any, dict[S, None]] = {}
        self._waits_for: dict[S, Hashable] = {}

    def __len__(self) -> int:
        return len(self._ready) + len(self._waits_for)

    def __iter__(self) -> Iterator[S]:
        return iter([*self._ready, *self._waits_for])

    @property
    def num_parked(self) -> int:
        return len(self._waits_for)

    @property
    def head(self) -> S | None:
        return self._ready[0] if self._ready else None

    def count_parked_before(self, sequence: S) -> int:
        """Those that wait for one key count as having come with the first of them."""
        groups = (group for group in self._parked.values() if group)
        return sum(len(group) for group in groups if next(iter(group)).arrival < sequence.arrival)

    def add(self, sequence: S) -> None:
        insort(self._ready, sequence, key=arrival_of)

    def remove(self, sequence: S) -> None:
        if sequence in self._waits_for:
            del self._parked[self._waits_for.pop(sequence)][sequence]
        else:
            removed = self._ready.pop(bisect_left(self._ready, sequence.arrival, key=arrival_of))
            assert removed is sequence

    def park(self, sequence: S, key: Hashable) -> None:
        self.remove(sequence)
        self._waits_for[sequence] = key
        self._parked.setdefault(key, {})[sequence] = None

    def wake(self, is_pending: Callable[[Any], bool]) -> None:
        for key in [key for key in self._parked if not is_pending(key)]:
            for sequence in self._parked.pop(key):
                del self._waits_for[sequence]
                self.add(sequence)
