"""Reads an engine's metrics from Ray's head, where the controller leaves them."""

import contextlib
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.metrics_core import Metric as Family

from pdray.metrics.exposition import families
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError, quote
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

    @contextlib.contextmanager
    def serving(self, host: str, port: int) -> Iterator[str]:
        """Yields the URL."""
        if type(port) is not int or not 0 <= port <= 65535:
            raise InvalidRequestError(f"port must be an integer from 0 to 65535, not {quote(port)}")
        if not (isinstance(host, str) and host):
            raise InvalidRequestError(f"host must be an address or a name, not {quote(host)}")
        try:
            server, _ = start_http_server(port, host, self._registry)
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"cannot listen on host {quote(host)}, port {port}: {error}") from None
        with server:
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
            finally:
                server.shutdown()
