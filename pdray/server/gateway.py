"""The actor that serves HTTP."""

import contextlib
import gc
import socket
import threading
import time

import uvicorn

from pdray.client.engine import Engine
from pdray.client.gateway_engine import GatewayEngine
from pdray.client.handle import Handle
from pdray.metrics.catalogue import RESTARTS
from pdray.protocol.errors import EngineUnavailableError, LaunchError, quote
from pdray.runtime.directory import load, store
from pdray.server.access import Keys
from pdray.server.app import make_app

_DRAIN_SECONDS = 60.0


class GatewayActor:
    """Listens at once, and answers 503 until every node serves."""

    def __init__(self, engine: str, host: str, port: int, keys: Keys) -> None:
        self._app = make_app(keys.access(host))
        self._attached = threading.Event()
        self._is_successor = load(engine, "gateway_started", bool)
        store(engine, "gateway_started", True)
        self._error: LaunchError | None = None
        try:
            listener = _listen(host, port)
        except LaunchError as error:
            self._error = error
            return
        config = uvicorn.Config(self._app, log_level="warning", timeout_keep_alive=600, backlog=4096)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()
        threading.Thread(target=self._attach, args=(engine,), name="attach", daemon=True).start()

    def ready(self) -> None:
        if self._error:
            raise self._error
        self._attached.wait()

    def drain(self) -> None:
        """Stops listening, and lets every request finish. Those that outlast the wait return their tokens so far."""
        engine = Engine(self._handle)
        deadline = time.monotonic() + _DRAIN_SECONDS
        self._server.should_exit = True
        self._thread.join(_DRAIN_SECONDS)
        with contextlib.suppress(EngineUnavailableError):  # for the requests of Python clients
            engine.pause_generation("drain", drain_timeout=max(0.0, deadline - time.monotonic()))
        with contextlib.suppress(EngineUnavailableError):
            engine.abort_all()
        self._thread.join(5)

    def _attach(self, engine: str) -> None:
        while not self._attached.is_set():
            time.sleep(0.1)
            with contextlib.suppress(EngineUnavailableError):  # the controller starts after the gateway
                self._handle = Handle.open(engine)
                self._app.state.engine = GatewayEngine(self._handle)
                gc.freeze()
                self._attached.set()
        if self._is_successor:
            self._app.state.engine.count(RESTARTS, "gateway")


def free_port(host: str, port: int) -> int:
    """Fails before anything slow has begun if the port is taken. Port 0 becomes a real one."""
    with _listen(host, port) as listener:
        return int(listener.getsockname()[1])


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise LaunchError(f"cannot listen on host {quote(host)}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
