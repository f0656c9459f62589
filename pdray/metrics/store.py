"""Keeps the whole cluster's figures, so that they outlast the processes that counted them."""

import itertools
from collections.abc import Iterable

from msgspec import Struct

from pdray.metrics import catalogue
from pdray.metrics.catalogue import METRICS, NO_NODE
from pdray.metrics.rates import WINDOW_SECONDS, Totals
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import Readings, Report

SNAPSHOT_KEY = "metrics"

_MAX_CLIENTS = 1024


class MetricsSnapshot(Struct):
    """All that a scrape needs, and all that the next controller needs to carry on.

    A node's name is never used twice, so the `node` label is a place instead: a role and the lowest free number.
    """

    places: dict[str, str] = {}  # the name of each one's latest node
    vacant: set[str] = set()
    accumulated: Readings = {}  # by place: the counts of clients, of the controller, and of processes that have gone
    reported: dict[str, tuple[int, Readings]] = {}  # by name: an incarnation, and what it last said
    gauges: Readings = {}  # the controller's, by name
    lost: set[str] = set()  # names whose last report no longer describes a process
    last_batches: dict[str, int] = {}  # by recent client: the number of its last batch
    paused_for: float | None = None  # None while the gate is open, and during sleep
    is_asleep: bool = False
    as_of: float = 0.0  # by the wall clock
    history: list[Totals] = []  # one a second, for rates

    def by_place(self, readings: Readings) -> Readings:
        places = {name: place for place, name in self.places.items()} | {"": ""}
        tally = Tally()
        for (metric, node, label), cells in readings.items():
            tally.merge({(metric, places.get(node, NO_NODE), label): cells})
        return tally.readings

    def total(self) -> Readings:
        latest = dict(self.gauges)
        for name, (_, readings) in self.reported.items():
            latest |= _counts(readings) if name in self.lost else readings
        tally = Tally(self.by_place(latest))
        tally.merge(self.accumulated)
        return tally.readings


class MetricsStore:
    def __init__(self, snapshot: MetricsSnapshot) -> None:
        self.snapshot = snapshot
        self.tally = Tally(snapshot.accumulated)  # for figures of the whole cluster

    def set_nodes(self, names: Iterable[str]) -> None:
        """Takes the names of all the nodes that there should be."""
        snapshot, present = self.snapshot, set(names)
        for place, name in snapshot.places.items():
            if name not in present:
                self._retire(name)
                snapshot.vacant.add(place)
        for name in sorted(present - set(snapshot.places.values()), key=number_of):
            candidates = (f"{name.partition('-')[0]}-{number}" for number in itertools.count())
            place = next(place for place in candidates if place in snapshot.vacant or place not in snapshot.places)
            snapshot.places[place] = name
            snapshot.vacant.discard(place)

    def on_report(self, report: Report) -> None:
        """The reports of one node must come in order."""
        name, incarnation = report.id
        if name in self.snapshot.reported and self.snapshot.reported[name][0] != incarnation:
            self._retire(name)
            self._accumulate({(catalogue.NODE_RESTARTS.name, name, ""): [1]})
        self.snapshot.reported[name] = incarnation, report.readings

    def on_batch(self, client: str, number: int, readings: Readings) -> None:
        """Adds what a client has counted since its last batch. One that comes again is ignored."""
        last_batches = self.snapshot.last_batches
        last = last_batches.pop(client, 0)
        last_batches[client] = max(last, number)
        if len(last_batches) > _MAX_CLIENTS:
            del last_batches[next(iter(last_batches))]
        if number > last:
            self._accumulate(readings)

    def pass_time(self, now: float, *, gate_is_open: bool, is_asleep: bool = False) -> None:
        """Sleep does not count as a pause, so a long one fires no alert."""
        snapshot, is_paused = self.snapshot, not (gate_is_open or is_asleep)
        elapsed, snapshot.as_of = max(0.0, now - snapshot.as_of), now
        if snapshot.is_asleep:
            self.tally.add(catalogue.ASLEEP_TIME, elapsed)
        snapshot.is_asleep = is_asleep
        if snapshot.paused_for is not None:
            self.tally.add(catalogue.PAUSED_TIME, elapsed)
            snapshot.paused_for = snapshot.paused_for + elapsed if is_paused else None
        elif is_paused:
            self.tally.add(catalogue.PAUSES)
            snapshot.paused_for = 0.0
        if not (snapshot.history and 0 <= now - snapshot.history[-1].at < 1):
            sources = [snapshot.accumulated, *(readings for _, readings in snapshot.reported.values())]
            recent = [totals for totals in snapshot.history if 0 < now - totals.at <= WINDOW_SECONDS]
            snapshot.history = [*recent, Totals.of(now, sources)]

    def _retire(self, name: str) -> None:
        if reported := self.snapshot.reported.pop(name, None):
            self._accumulate(_counts(reported[1]))

    def _accumulate(self, readings: Readings) -> None:
        self.tally.merge(self.snapshot.by_place(readings))


def number_of(name: str) -> int:
    return int(name.partition("-")[2])


def _counts(readings: Readings) -> Readings:
    return {series: cells for series, cells in readings.items() if METRICS[series[0]].kind != "gauge"}
