"""The actor that serves HTTP."""

import contextlib
import gc
import socket
import threading
import time

import uvicorn

from pdray.client.gateway_engine import GatewayEngine
from pdray.client.handle import Handle
from pdray.client.text.chat import import_renderer
from pdray.metrics.catalogue import RESTARTS
from pdray.policies.access import Access
from pdray.protocol.deployment import GATEWAY, TokenizerSpec
from pdray.protocol.errors import EngineUnavailableError, LaunchError
from pdray.runtime.directory import load, store
from pdray.runtime.gateway_problems import set_gateway_problem
from pdray.server.app import make_app
from pdray.server.listening import count_listeners, listen

_RETRY_SECONDS = 0.5
_WATCH_SECONDS = 2.0


class GatewayActor:
    """Listens at once, and answers 503 until every node serves. All state that outlasts a call is the engine's."""

    def __init__(self, engine: str, part: str, access: Access, port: int, num_gateways: int) -> None:
        self._engine, self._part, self._num_gateways = engine, part, num_gateways
        self._host, self._port = access.host, port
        self._is_successor = load(engine, f"{part}/started", bool)
        store(engine, f"{part}/started", True)
        self._app = make_app(access)
        config = uvicorn.Config(self._app, log_level="warning", timeout_keep_alive=600, backlog=4096)
        self._server = uvicorn.Server(config)
        self._handle: Handle | None = None
        self._attached = threading.Event()
        self._error: LaunchError | None = None
        try:
            listener = self._listen()
        except LaunchError as error:
            listener = None
            if not self._is_successor:
                self._error = error
                return
        self._thread = threading.Thread(target=self._serve, args=(listener,), name="http", daemon=True)
        self._thread.start()
        threading.Thread(target=self._attach, name="attach", daemon=True).start()

    def ready(self) -> None:
        if self._error:
            raise self._error
        self._attached.wait()

    def stop_listening(self, timeout: float) -> None:
        """Returns when the requests under way have been answered, or at the timeout."""
        self._server.should_exit = True
        self._thread.join(timeout)

    def _listen(self) -> socket.socket:
        return listen(self._host, self._port, shared=self._num_gateways > 1)

    def _serve(self, listener: socket.socket | None) -> None:
        while listener is None:
            if self._server.should_exit:
                return
            try:
                listener = self._listen()
            except LaunchError as error:
                set_gateway_problem(self._engine, self._part, f"{error}; it keeps trying")
                time.sleep(_RETRY_SECONDS)
        set_gateway_problem(self._engine, self._part, None)
        if self._num_gateways > 1 and self._part == GATEWAY:
            threading.Thread(target=self._watch_port, args=(listener,), name="port", daemon=True).start()
        self._server.run([listener])

    def _watch_port(self, listener: socket.socket) -> None:
        problem = f"another program listens on port {self._port} too, and gets some of this engine's calls; stop it"
        was_crowded = False
        while not self._server.should_exit:
            if (is_crowded := count_listeners(listener) > self._num_gateways) != was_crowded:
                set_gateway_problem(self._engine, self._part, problem if is_crowded else None)
            was_crowded = is_crowded
            time.sleep(_WATCH_SECONDS)

    def _attach(self) -> None:
        if (tokenizer := load(self._engine, "tokenizer", TokenizerSpec)) and tokenizer.chat_template:
            import_renderer()
        while not self._attached.is_set():
            time.sleep(0.1)
            with contextlib.suppress(EngineUnavailableError):  # the controller starts after the gateway
                handle = Handle.open(self._engine)
                self._handle, self._app.state.engine = handle, GatewayEngine(handle)
                gc.freeze()
                gc.set_threshold(10_000)  # or every step's pieces start a collection
                self._attached.set()
        if self._is_successor:
            self._app.state.engine.count(RESTARTS, "gateway")
