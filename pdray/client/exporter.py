"""Reads an engine's metrics from Ray's head, where the controller leaves them."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric as Family

from pdray.metrics.exposition import families
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot
from pdray.protocol.errors import EngineUnavailableError
from pdray.runtime.directory import load


class Exporter:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> Iterator[Family]:
        snapshot = load(self._engine, SNAPSHOT_KEY, MetricsSnapshot)
        if snapshot is None:
            raise EngineUnavailableError(f"the engine {self._engine!r} has shut down")
        return families(snapshot, time.time())

    def text(self) -> str:
        return generate_latest(self._registry).decode()
