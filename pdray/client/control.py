"""Calls to an engine's controller, which outlast its restarts."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError

from pdray.client.long_wait import LongWait
from pdray.protocol.deployment import CONTROLLER
from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.runtime.controller_api import SENT_ONCE, ControllerApi
from pdray.runtime.ray_driver import is_connected
from pdray.runtime.remote import Method, Remote

RESTART_PATIENCE = 60.0
_POLL_SECONDS = 0.2  # Ray never answers a call that was under way when it shut down
_AWAITED = {
    ControllerApi.info.__name__: "a node to serve",
    ControllerApi.pause.__name__: "the nodes to pause; a drain lasts as long as their requests",
    ControllerApi.sleep.__name__: "the nodes to pause and free their memory, after any update that is being written",
    ControllerApi.wake.__name__: "the nodes to take their memory; a first wake compiles kernels",
    ControllerApi.scale.__name__: "new nodes to load, or old ones to finish their requests",
    ControllerApi.join_group.__name__: "the trainer, and every other rank, to join the group",
    ControllerApi.receive_broadcast.__name__: "the trainer to broadcast the bucket",
}

P = ParamSpec("P")
R = TypeVar("R")


class ControllerClient:
    """Any thread or event loop may use it. Every call waits `RESTART_PATIENCE` for a controller that is restarting."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.remote = Remote[ControllerApi].find(engine, CONTROLLER)
        self.is_closed = False

    async def call(self, method: Method[ControllerApi, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if method in SENT_ONCE:
            await self.call(ControllerApi.ping)
        patience = _Patience(method)
        while True:
            with self._translating(patience):
                self._keep_waiting(patience)
                answer = self.remote.call(method, *arguments, **keywords)
                try:
                    while not (await asyncio.wait([answer], timeout=_POLL_SECONDS))[0]:
                        self._keep_waiting(patience)
                finally:
                    answer.cancel()
                return answer.result()
            await asyncio.sleep(_POLL_SECONDS)

    def get(self, method: Method[ControllerApi, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Like `call`, but blocks this thread."""
        if method in SENT_ONCE:
            self.get(ControllerApi.ping)
        patience = _Patience(method)
        while True:
            with self._translating(patience):
                self._keep_waiting(patience)
                answer: concurrent.futures.Future[R] = self.remote.send(method, *arguments, **keywords).future()
                while not concurrent.futures.wait([answer], _POLL_SECONDS).done:
                    self._keep_waiting(patience)
                return answer.result()
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Fails the calls that are under way, and all later ones."""
        self.is_closed = True

    def _keep_waiting(self, patience: "_Patience") -> None:
        if self.is_closed or not is_connected():
            raise unavailable(self.engine)
        patience.on_wait()

    @contextlib.contextmanager
    def _translating(self, patience: "_Patience") -> Iterator[None]:
        """Turns Ray's errors into ours, and swallows one after which the call should be made again."""
        try:
            yield
        except RayTaskError as error:
            if isinstance(error.cause, PdrayError):
                raise error.cause from None
            raise
        except ActorDiedError:
            raise unavailable(self.engine) from None
        except ActorUnavailableError:
            patience.on_controller_lost()


class _Patience:
    """Counts from the loss of the controller, as a call may have run for long before that."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._may_repeat = method not in SENT_ONCE
        self._deadline: float | None = None
        self._awaited = _AWAITED.get(method.__name__, f"the controller to finish {method.__name__}")
        self._long_wait = LongWait()

    def on_wait(self) -> None:
        self._long_wait.note("the controller to restart" if self._deadline else self._awaited)

    def on_controller_lost(self) -> None:
        if not self._may_repeat:
            message = "the controller was lost during this call, which took effect on all nodes or on none"
            raise EngineUnavailableError(message) from None
        self._deadline = self._deadline or time.monotonic() + RESTART_PATIENCE
        if time.monotonic() > self._deadline:
            raise EngineUnavailableError(f"the controller did not come back within {RESTART_PATIENCE:g} s") from None


def unavailable(engine: str) -> EngineUnavailableError:
    return EngineUnavailableError(f"the engine {engine!r} has shut down, or this handle is closed")
