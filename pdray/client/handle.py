"""What one handle holds, from its first call until it is closed."""

import contextlib
import threading
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pdray.client.aborts import AbortLog, Mark
from pdray.client.control import ControllerClient, unavailable
from pdray.client.episodes.calls import EpisodeClient
from pdray.client.intake import Intake
from pdray.client.prompts import CheckedGrammars, PromptReader
from pdray.client.sample import Sample
from pdray.client.session import Session
from pdray.client.threads import in_thread
from pdray.protocol.budget import PYTHON_BUDGET, Budget
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.options import Options
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.directory import load
from pdray.runtime.ray_driver import is_connected

if TYPE_CHECKING:
    from pdray.client.weight_sender import WeightSender


class Connection:
    """Making one blocks until the engine serves."""

    def __init__(self, engine: str, aborts: AbortLog) -> None:
        self.controller = ControllerClient(engine)
        self.info = info = self.controller.get(ControllerApi.info)
        self.deployment = info.deployment
        self.reader = PromptReader(info, load(engine, "tokenizer", TokenizerSpec))
        self.episodes = EpisodeClient(info.deployment)
        self.session = Session(self.controller, aborts)
        weakref.finalize(self, self.session.abandon)  # Ray tasks seldom close the handles that they are given

    @cached_property
    def sender(self) -> "WeightSender":
        from pdray.client.weight_sender import WeightSender  # a client that only generates needs no torch

        return WeightSender(self.controller, self.deployment)

    def require_adapter(self, samples: list[Sample]) -> list[Sample]:
        """Refuses a call for other weights than are served. One that a load overtakes is aborted by its node."""
        view, wanted = self.session.view, samples[0].request.adapter if samples else None
        if samples and view.version.why_unfit_for(wanted):
            view = self.controller.get(ControllerApi.view)
            if view.gate == "open" and (reason := view.version.why_unfit_for(wanted)):
                raise InvalidRequestError(reason)
        return samples

    def close(self) -> None:
        self.session.close()
        self.reader.grammars.close()
        vars(self).pop("sender", None)  # a stream or a traceback may keep this alive; a send under way has its own hold


class Handle:
    """An `Engine` and its `aio` share one. It connects at its first use, so making or unpickling one does no I/O."""

    def __init__(self, name: str, url: str | None) -> None:
        self.name, self.url = name, url
        self.owned = contextlib.ExitStack()  # closed with this handle, after its requests have ended
        self.aborts, self.intake = AbortLog(), Intake()
        self._connection: Connection | None = None
        self._closed = False
        self._lock = threading.RLock()  # a signal's handler may close it

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.name, self.url)

    @classmethod
    def open(cls, name: str) -> "Handle":
        """A handle that has connected."""
        handle = cls(name, None)
        handle.url = handle.connect().deployment.url
        return handle

    def connect(self) -> Connection:
        self._require_open()
        with self._lock:
            self._require_open()
            self._connection = self._connection or Connection(self.name, self.aborts)
            return self._connection

    async def connected(self) -> Connection:
        self._require_open()
        return self._connection or await in_thread(self.connect)

    def read(self, prompts: object, params: object, options: Options) -> list[Sample]:
        """Checks and tokenises a call. An abort that comes meanwhile reaches its samples as they are submitted."""
        began_at, connection = self.aborts.latest, self.connect()
        samples = connection.require_adapter(connection.reader.read(prompts, params, options, stream=False))
        self.aborts.track(samples, began_at)
        return samples

    async def prepare(
        self,
        prompts: object,
        params: object,
        options: Options,
        *,
        stream: bool,
        budget: Budget = PYTHON_BUDGET,
        began_at: Mark | None = None,
    ) -> list[Sample]:
        """Like `read`, off the event loop. Cancelling it stops the work at the next prompt."""
        began_at, is_wanted = began_at or self.aborts.latest, True
        grammars: CheckedGrammars = {}

        def read() -> list[Sample]:
            connection = self.connect()
            reader = connection.reader
            samples = reader.read(
                prompts, params, options, stream=stream, budget=budget, is_wanted=lambda: is_wanted, grammars=grammars
            )
            return connection.require_adapter(samples)

        self._require_open()
        try:
            samples = await self.intake.run(read, prompts, params, options)
        finally:
            is_wanted = False
        self.aborts.track(samples, began_at)
        return samples

    def close(self) -> None:
        with self._lock:
            connection, self._connection, self._closed = self._connection, None, True
            with self.owned:
                if connection:
                    connection.close()
                self.intake.close()

    def _require_open(self) -> None:
        connection = self._connection
        if self._closed or (connection and connection.controller.is_closed) or not is_connected():
            raise unavailable(self.name)
