"""Keeps the whole cluster's figures, so that they outlast the processes that counted them."""

import itertools
from collections.abc import Iterable

from msgspec import Struct

from pdray.metrics import catalogue
from pdray.metrics.catalogue import METRICS, NO_NODE
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import Readings, Report

BOOKS_KEY = "metrics"

_MAX_RECEIPTS = 1024


class Books(Struct):
    """All that a scrape needs, and all that the next controller needs to carry on.

    A node's name is never used twice, so the `node` label is a place instead: a role and the lowest free number.
    """

    places: dict[str, str] = {}  # the name of each one's latest node
    vacant: set[str] = set()
    settled: Readings = {}  # by place: the counts of clients, of the controller, and of processes that have gone
    reported: dict[str, tuple[int, Readings]] = {}  # by name: an incarnation, and what it last said
    gauges: Readings = {}  # the controller's, by name
    lost: set[str] = set()  # names whose last report no longer describes a process
    receipts: dict[str, int] = {}  # the last batch of each recent client
    paused_for: float | None = None  # None while the gate is open
    as_of: float = 0.0  # by the wall clock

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
        tally.merge(self.settled)
        return tally.readings


class Ledger:
    def __init__(self, books: Books) -> None:
        self.books = books
        self.tally = Tally(books.settled)  # for figures of the whole cluster

    def seat(self, names: Iterable[str]) -> None:
        """Takes the names of all the nodes that there should be."""
        books, present = self.books, set(names)
        for place, name in books.places.items():
            if name not in present:
                self._retire(name)
                books.vacant.add(place)
        for name in sorted(present - set(books.places.values()), key=number_of):
            candidates = (f"{name.partition('-')[0]}-{number}" for number in itertools.count())
            place = next(place for place in candidates if place in books.vacant or place not in books.places)
            books.places[place] = name
            books.vacant.discard(place)

    def on_report(self, report: Report) -> None:
        """The reports of one node must come in order."""
        name, incarnation = report.id
        if name in self.books.reported and self.books.reported[name][0] != incarnation:
            self._retire(name)
            self._settle({(catalogue.NODE_RESTARTS.name, name, ""): [1]})
        self.books.reported[name] = incarnation, report.readings

    def on_batch(self, client: str, number: int, readings: Readings) -> None:
        """Adds what a client has counted since its last batch. One that comes again is ignored."""
        receipts = self.books.receipts
        last = receipts.pop(client, 0)
        receipts[client] = max(last, number)
        if len(receipts) > _MAX_RECEIPTS:
            del receipts[next(iter(receipts))]
        if number > last:
            self._settle(readings)

    def pass_time(self, now: float, *, gate_is_open: bool) -> None:
        books = self.books
        elapsed, books.as_of = max(0.0, now - books.as_of), now
        if books.paused_for is not None:
            self.tally.add(catalogue.PAUSED_TIME, elapsed)
            books.paused_for = None if gate_is_open else books.paused_for + elapsed
        elif not gate_is_open:
            self.tally.add(catalogue.PAUSES)
            books.paused_for = 0.0

    def _retire(self, name: str) -> None:
        if reported := self.books.reported.pop(name, None):
            self._settle(_counts(reported[1]))

    def _settle(self, readings: Readings) -> None:
        self.tally.merge(self.books.by_place(readings))


def number_of(name: str) -> int:
    return int(name.partition("-")[2])


def _counts(readings: Readings) -> Readings:
    return {series: cells for series, cells in readings.items() if METRICS[series[0]].kind != "gauge"}
