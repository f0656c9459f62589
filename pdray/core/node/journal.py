"""What a node notes of its sequences' waits, for metrics and logs. No decision reads it."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from pdray.protocol.events import Mishap, Note, Waits


@dataclass(slots=True)
class _Entry:
    moved_on_at: float  # its arrival, and later its latest token
    queue: str | None = None
    was_admitted: bool = False
    has_sampled: bool = False


class Journal:
    """No call costs more when the queues are deep."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._entered_at: defaultdict[str, OrderedDict[Hashable, float]] = defaultdict(OrderedDict)
        self._waits = Waits()
        self._mishaps: list[Mishap] = []

    @property
    def oldest_since(self) -> dict[str, float]:
        return {queue: next(iter(times.values())) for queue, times in self._entered_at.items() if times}

    def move(self, item: Hashable, queue: str | None, now: float) -> None:
        """An item arrives with its first move, and leaves the node with a move to None."""
        entry = self._entries.setdefault(item, _Entry(now))
        if entry.queue is not None:
            del self._entered_at[entry.queue][item]
        entry.queue = queue
        if queue is None:
            del self._entries[item]
        else:
            self._entered_at[queue][item] = now

    def admit(self, item: Hashable, now: float) -> None:
        entry = self._entries[item]
        if not entry.was_admitted:
            entry.was_admitted = True
            self._waits.admission.append(now - entry.moved_on_at)

    def sample(self, item: Hashable, now: float) -> None:
        entry = self._entries[item]
        (self._waits.next_token if entry.has_sampled else self._waits.first_token).append(now - entry.moved_on_at)
        entry.moved_on_at, entry.has_sampled = now, True

    def warn(self, rid: str, what: str) -> None:
        self._mishaps.append(Mishap(rid, what))

    def take_notes(self) -> list[Note]:
        notes: list[Note] = [self._waits, *self._mishaps]
        self._waits, self._mishaps = Waits(), []
        return notes
