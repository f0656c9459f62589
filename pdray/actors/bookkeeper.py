"""Keeps the controller's ledger of metrics, and leaves it with Ray's head for scrapes and for a successor."""

import asyncio
import time

from pdray.client.directory import load, store
from pdray.core.coordinator import Coordinator
from pdray.metrics import catalogue
from pdray.metrics.ledger import BOOKS_KEY, Books, Ledger, number_of
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import Orders, Readings, Report, Status
from pdray.protocol.deployment import Deployment

_ROUTINE_SECONDS = 1.0  # between stores while there is no news: each takes processor time from CPU nodes
_REST_SECONDS = 0.2


class Bookkeeper:
    """A scrape sees only what has been stored, so the death of a controller takes back nothing that one saw."""

    def __init__(self, deployment: Deployment, coordinator: Coordinator) -> None:
        self._engine, self._coordinator = deployment.name, coordinator
        self._due, self._stored = asyncio.Event(), asyncio.Event()
        self._due_at = 0.0
        self._stored_orders: Orders | None = None
        self._headlines: dict[str, tuple[Status, bool]] = {}  # by node: its status, and whether it is idle
        inherited = load(self._engine, BOOKS_KEY, Books)
        self.ledger = Ledger(inherited or Books(as_of=time.time()))
        if inherited:
            self.ledger.tally.add(catalogue.RESTARTS, label="controller")
        else:
            self.ledger.seat(deployment.shares)
            self._store()

    def on_report(self, report: Report) -> None:
        if self._coordinator.recovered:  # until then, it is not known which nodes belong
            self.ledger.on_report(report)
            if (headline := (report.status, report.counters.is_idle)) != self._headlines.get(report.id.name):
                self._headlines[report.id.name], self._due_at = headline, 0.0

    def on_batch(self, client: str, number: int, readings: Readings) -> None:
        self.ledger.on_batch(client, number, readings)
        self._due_at = 0.0
        self.on_advance()

    def on_advance(self) -> None:
        if (coordinator := self._coordinator).recovered:
            self.ledger.seat(coordinator.membership.seats)
            self.ledger.pass_time(time.time(), gate_is_open=coordinator.orders.gate == "open")
            if time.monotonic() >= self._due_at or coordinator.orders is not self._stored_orders:
                self._due.set()

    async def until_stored(self) -> None:
        await self._stored.wait()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._due_at, self._stored_orders = time.monotonic() + _ROUTINE_SECONDS, self._coordinator.orders
            self._store()
            self._stored.set()
            self._stored.clear()
            await asyncio.sleep(_REST_SECONDS)

    def _store(self) -> None:
        coordinator, books, gauges = self._coordinator, self.ledger.books, Tally()
        orders, seats = coordinator.orders, coordinator.membership.seats
        gauges.add(catalogue.GATE, label=orders.gate)
        gauges.add(catalogue.PAUSE_AGE, books.paused_for or 0)
        gauges.add(catalogue.COMMITTED_EPOCH, orders.version.epoch)
        gauges.add(catalogue.HEALTHY, coordinator.view({}).healthy)
        self._headlines = {name: headline for name, headline in self._headlines.items() if name in seats}
        books.lost = {name for name, seat in seats.items() if seat.gone or orders.is_evicted(seat.id)}
        for name, seat in seats.items():
            version = None if name in books.lost else seat.status.version
            gauges.add(catalogue.WEIGHT_EPOCH, version.epoch if version else -1, node=name)
            gauges.add(catalogue.NODE_HEALTHY, not (name in books.lost or coordinator.problem(seat)), node=name)
            gauges.add(catalogue.NODE_NUMBER, number_of(name), node=name)
        books.gauges = gauges.readings
        store(self._engine, BOOKS_KEY, books)
