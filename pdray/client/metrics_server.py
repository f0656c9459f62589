"""Serves an engine's metrics from a client's own process."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from msgspec.structs import replace

from pdray.policies.access import ACCESS_KEY, Access, is_loopback
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError, quote
from pdray.protocol.values import integer
from pdray.runtime.directory import load

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.contextmanager
def serving_metrics(engine: str, read: Callable[[], str], host: str, port: int) -> Iterator[str]:
    """Yields the URL. Beyond loopback, a scrape needs the engine's API key, as it does at the gateway."""
    port = integer("port", port, 0, 65535)
    if not (isinstance(host, str) and host):
        raise InvalidRequestError(f"host must be an address or a name, not {quote(host)}")
    access = replace(load(engine, ACCESS_KEY, Access) or Access(), host=host)
    if reason := access.why_unsafe():
        raise InvalidRequestError(reason)
    if is_loopback(host):
        access = replace(access, api_key=None)
    try:
        server = _MetricsServer(access, read, port)
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequestError(f"cannot listen on host {quote(host)}, port {port}: {error}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="pdray-metrics", daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
        finally:
            server.shutdown()


class _MetricsServer(ThreadingHTTPServer):
    """prometheus-client's own server cannot ask for a key."""

    def __init__(self, access: Access, read: Callable[[], str], port: int) -> None:
        self.access, self.read = access, read
        self.address_family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        super().__init__((access.host, port), _Scrape)


class _Scrape(BaseHTTPRequestHandler):
    server: _MetricsServer
    timeout = 30

    def do_GET(self) -> None:
        access, headers = self.server.access, {name.lower(): value for name, value in self.headers.items()}
        try:
            status, text = access.check_origin(headers) or access.check_generation(headers) or (200, self.server.read())
        except EngineUnavailableError as error:
            status, text = 503, str(error)
        self.send_response(status)
        self.send_header("Content-Type", TEXT_FORMAT)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *arguments: object) -> None:
        pass
