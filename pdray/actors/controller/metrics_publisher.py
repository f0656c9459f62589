"""Publishes snapshots of the controller's `MetricsStore` to Ray's head, for scrapes and for a successor."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from pdray.core.controller.context import UpdateEnded
from pdray.core.controller.controller import Controller
from pdray.metrics import catalogue
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot, MetricsStore, number_of
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import ClusterState, Readings, Report, Status
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import PdrayError
from pdray.runtime.directory import load, store

_ROUTINE_SECONDS = 1.0  # between stores while there is no news: each takes processor time from CPU nodes
_REST_SECONDS = 0.2


class MetricsPublisher:
    """A scrape sees only what has been stored, so the death of a controller takes back nothing that one saw."""

    def __init__(self, deployment: Deployment, controller: Controller) -> None:
        self._engine, self._controller = deployment.name, controller
        self._due, self._stored = asyncio.Event(), asyncio.Event()
        self._due_at = 0.0
        self._stored_state: ClusterState | None = None
        self._summaries: dict[str, tuple[Status, bool]] = {}  # by node: its status, and whether it is idle
        inherited = load(self._engine, SNAPSHOT_KEY, MetricsSnapshot)
        self.metrics_store = MetricsStore(inherited or MetricsSnapshot(as_of=time.time()))
        if inherited:
            self.metrics_store.tally.add(catalogue.RESTARTS, label="controller")
        else:
            self.metrics_store.set_nodes(deployment.node_resources)
            self._store()

    def on_report(self, report: Report) -> None:
        if self._controller.recovered:  # until then, it is not known which nodes belong
            self.metrics_store.on_report(report)
            if (summary := (report.status, report.counters.is_idle)) != self._summaries.get(report.id.name):
                self._summaries[report.id.name], self._due_at = summary, 0.0

    def on_batch(self, client: str, number: int, readings: Readings) -> None:
        self.metrics_store.on_batch(client, number, readings)
        self._due_at = 0.0
        self.on_advance()

    def on_update_ended(self, ended: UpdateEnded) -> None:
        tally = self.metrics_store.tally
        tally.add(catalogue.UPDATES, label="committed" if ended.committed else "discarded")
        for phase, seconds in ended.seconds.items():
            tally.observe(catalogue.UPDATE_TIME, seconds, label=phase)
        self._due_at = 0.0

    @contextlib.contextmanager
    def timing(self, call: str) -> Iterator[None]:
        """For a sleep or a wake."""
        tally, began = self.metrics_store.tally, time.monotonic()
        try:
            yield
            tally.observe(catalogue.SLEEP_CALL_TIME, time.monotonic() - began, label=call)
        except PdrayError:
            tally.add(catalogue.SLEEP_FAILURES, label=call)
            raise
        finally:
            self._due.set()

    def on_advance(self) -> None:
        if (controller := self._controller).recovered:
            self.metrics_store.set_nodes(controller.membership.records)
            state = controller.state
            self.metrics_store.pass_time(time.time(), gate_is_open=state.gate == "open", is_asleep=bool(state.asleep))
            if time.monotonic() >= self._due_at or controller.state is not self._stored_state:
                self._due.set()

    async def until_stored(self) -> None:
        await self._stored.wait()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._due_at, self._stored_state = time.monotonic() + _ROUTINE_SECONDS, self._controller.state
            self._store()
            self._stored.set()
            self._stored.clear()
            await asyncio.sleep(_REST_SECONDS)

    def _store(self) -> None:
        controller, snapshot, gauges = self._controller, self.metrics_store.snapshot, Tally()
        cluster_state, records = controller.state, controller.membership.records
        gauges.add(catalogue.GATE, label=cluster_state.gate)
        for tag in cluster_state.asleep:
            gauges.add(catalogue.ASLEEP, label=tag)
        gauges.add(catalogue.WEIGHTS_DROPPED, cluster_state.weights_dropped)
        gauges.add(catalogue.PAUSE_AGE, snapshot.paused_for or 0)
        gauges.add(catalogue.COMMITTED_EPOCH, cluster_state.version.epoch)
        gauges.add(catalogue.HEALTHY, controller.view({}).healthy)
        self._summaries = {name: summary for name, summary in self._summaries.items() if name in records}
        snapshot.lost = {name for name, record in records.items() if record.gone or cluster_state.is_evicted(record.id)}
        for name, record in records.items():
            version = None if name in snapshot.lost else record.status.version
            gauges.add(catalogue.WEIGHT_EPOCH, version.epoch if version else -1, node=name)
            gauges.add(catalogue.NODE_HEALTHY, not (name in snapshot.lost or controller.problem(record)), node=name)
            gauges.add(catalogue.NODE_NUMBER, number_of(name), node=name)
        snapshot.gauges = gauges.readings
        store(self._engine, SNAPSHOT_KEY, snapshot)
