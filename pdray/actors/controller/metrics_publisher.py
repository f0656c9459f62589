"""Publishes snapshots of the controller's `MetricsStore` to Ray's head, for scrapes and for a successor."""

import asyncio
import time

from pdray.core.controller.coordinator import Coordinator
from pdray.metrics import catalogue
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot, MetricsStore, number_of
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import ClusterState, Readings, Report, Status
from pdray.protocol.deployment import Deployment
from pdray.runtime.directory import load, store

_ROUTINE_SECONDS = 1.0  # between stores while there is no news: each takes processor time from CPU nodes
_REST_SECONDS = 0.2


class MetricsPublisher:
    """A scrape sees only what has been stored, so the death of a controller takes back nothing that one saw."""

    def __init__(self, deployment: Deployment, coordinator: Coordinator) -> None:
        self._engine, self._coordinator = deployment.name, coordinator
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
        if self._coordinator.recovered:  # until then, it is not known which nodes belong
            self.metrics_store.on_report(report)
            if (summary := (report.status, report.counters.is_idle)) != self._summaries.get(report.id.name):
                self._summaries[report.id.name], self._due_at = summary, 0.0

    def on_batch(self, client: str, number: int, readings: Readings) -> None:
        self.metrics_store.on_batch(client, number, readings)
        self._due_at = 0.0
        self.on_advance()

    def on_advance(self) -> None:
        if (coordinator := self._coordinator).recovered:
            self.metrics_store.set_nodes(coordinator.membership.records)
            self.metrics_store.pass_time(time.time(), gate_is_open=coordinator.cluster_state.gate == "open")
            if time.monotonic() >= self._due_at or coordinator.cluster_state is not self._stored_state:
                self._due.set()

    async def until_stored(self) -> None:
        await self._stored.wait()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._due_at, self._stored_state = time.monotonic() + _ROUTINE_SECONDS, self._coordinator.cluster_state
            self._store()
            self._stored.set()
            self._stored.clear()
            await asyncio.sleep(_REST_SECONDS)

    def _store(self) -> None:
        coordinator, snapshot, gauges = self._coordinator, self.metrics_store.snapshot, Tally()
        cluster_state, records = coordinator.cluster_state, coordinator.membership.records
        gauges.add(catalogue.GATE, label=cluster_state.gate)
        gauges.add(catalogue.PAUSE_AGE, snapshot.paused_for or 0)
        gauges.add(catalogue.COMMITTED_EPOCH, cluster_state.version.epoch)
        gauges.add(catalogue.HEALTHY, coordinator.view({}).healthy)
        self._summaries = {name: summary for name, summary in self._summaries.items() if name in records}
        snapshot.lost = {name for name, record in records.items() if record.gone or cluster_state.is_evicted(record.id)}
        for name, record in records.items():
            version = None if name in snapshot.lost else record.status.version
            gauges.add(catalogue.WEIGHT_EPOCH, version.epoch if version else -1, node=name)
            gauges.add(catalogue.NODE_HEALTHY, not (name in snapshot.lost or coordinator.problem(record)), node=name)
            gauges.add(catalogue.NODE_NUMBER, number_of(name), node=name)
        snapshot.gauges = gauges.readings
        store(self._engine, SNAPSHOT_KEY, snapshot)
