"""The samples that wait in a client for room in the cluster."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

from pdray.policies.ordering import MOST_PASSES


class Waiter(Protocol):
    priority: int
    submitted_at: float

    @property
    def num_prompt_tokens(self) -> int: ...


W = TypeVar("W", bound=Waiter)


class Backlog(Generic[W]):
    """They leave by priority, and then in order. It may hold a million."""

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[W, None]] = {}
        self._priorities: list[int] = []  # of those levels, sorted
        self._num_passes = self._length = self.num_tokens = 0

    def __len__(self) -> int:
        return self._length

    def longest_wait(self, now: float) -> float:
        return now - min((self._head(priority).submitted_at for priority in self._priorities), default=now)

    def add(self, sample: W, *, first: bool = False) -> None:
        if (level := self._levels.get(sample.priority)) is None:
            level = self._levels[sample.priority] = OrderedDict()
            insort(self._priorities, sample.priority)
        level[sample] = None
        self._length, self.num_tokens = self._length + 1, self.num_tokens + sample.num_prompt_tokens
        level.move_to_end(sample, last=not first)

    def discard(self, sample: W) -> None:
        if sample in (level := self._levels.get(sample.priority, OrderedDict())):
            del level[sample]
            self._length, self.num_tokens = self._length - 1, self.num_tokens - sample.num_prompt_tokens
            if not level:
                del self._levels[sample.priority], self._priorities[bisect_left(self._priorities, sample.priority)]

    def take(self) -> W:
        """Now and then the oldest of those that priority holds back is promoted, so that none starves."""
        taken = self._head(self._priorities[0])
        self._num_passes = self._num_passes + 1 if len(self._levels) > 1 else 0
        if self._num_passes == MOST_PASSES:
            self._num_passes = 0
            oldest = min(map(self._head, self._priorities[1:]), key=lambda sample: sample.submitted_at)
            if oldest.submitted_at < taken.submitted_at:
                self.discard(oldest)
                oldest.priority = taken.priority
                self.add(oldest, first=True)
        self.discard(taken)
        return taken

    def _head(self, priority: int) -> W:
        return next(iter(self._levels[priority]))
