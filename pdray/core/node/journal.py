"""What a node notes of its sequences' waits, for metrics, logs and results. No decision reads it."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from pdray.protocol.events import Mishap, Note, Waits
from pdray.protocol.moves import Waited


@dataclass(slots=True)
class _Entry:
    moved_on_at: float  # its arrival, and later its latest token
    queue: str | None = None
    queue_time: float | None = None
    time_to_first_token: float | None = None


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

    def export(self, item: Hashable, now: float) -> Waited:
        entry = self._entries[item]
        return Waited(now - entry.moved_on_at, entry.queue_time, entry.time_to_first_token)

    def adopt(self, item: Hashable, waited: Waited, now: float) -> None:
        """An item's waits go on from where they stood on another node. This comes before its first move."""
        self._entries[item] = _Entry(now - waited.since_progress, None, waited.queue_time, waited.time_to_first_token)

    def admit(self, item: Hashable, now: float) -> None:
        entry = self._entries[item]
        if entry.queue_time is None:
            entry.queue_time = now - entry.moved_on_at
            self._waits.admission.append(entry.queue_time)

    def sample(self, item: Hashable, now: float) -> None:
        entry = self._entries[item]
        waited, entry.moved_on_at = now - entry.moved_on_at, now
        if entry.time_to_first_token is None:
            entry.time_to_first_token = waited
            self._waits.first_token.append(waited)
        else:
            self._waits.next_token.append(waited)

    def waits_of(self, item: Hashable) -> tuple[float | None, float | None]:
        """From its arrival until it was admitted, and until its first token."""
        entry = self._entries[item]
        return entry.queue_time, entry.time_to_first_token

    def warn(self, rid: str, what: str) -> None:
        self._mishaps.append(Mishap(rid, what))

    def take_notes(self) -> list[Note]:
        notes: list[Note] = [self._waits, *self._mishaps]
        self._waits, self._mishaps = Waits(), []
        return notes
