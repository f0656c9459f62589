"""What one handle holds, from its first call until it is closed."""

import contextlib
import threading
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pdray.client.control import ControllerClient, unavailable
from pdray.client.prompts import PromptReader
from pdray.client.session import Session
from pdray.client.threads import in_thread
from pdray.protocol.deployment import TokenizerSpec
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.directory import load
from pdray.runtime.ray_driver import is_connected

if TYPE_CHECKING:
    from pdray.client.weight_sender import WeightSender


class Connection:
    """Making one blocks until the engine serves."""

    def __init__(self, engine: str) -> None:
        self.controller = ControllerClient(engine)
        self.info = info = self.controller.get(ControllerApi.info)
        self.deployment = info.deployment
        self.reader = PromptReader(info, load(engine, "tokenizer", TokenizerSpec))
        self.session = Session(self.controller)
        weakref.finalize(self, self.session.abandon)  # Ray tasks seldom close the handles that they are given

    @cached_property
    def sender(self) -> "WeightSender":
        from pdray.client.weight_sender import WeightSender  # a client that only generates needs no torch

        return WeightSender(self.controller, self.deployment)


class Handle:
    """An `Engine` and its `aio` share one. It connects at its first use, so making or unpickling one does no I/O."""

    def __init__(self, name: str, url: str | None) -> None:
        self.name, self.url = name, url
        self.owned = contextlib.ExitStack()  # closed with this handle, after its requests have ended
        self._connection: Connection | None = None
        self._closed = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self.name, self.url)

    @classmethod
    def open(cls, name: str) -> "Handle":
        """A handle that has connected."""
        handle = cls(name, None)
        handle.url = handle.connect().deployment.url
        return handle

    def connect(self) -> Connection:
        with self._lock:
            if self._closed or not is_connected():
                raise unavailable(self.name)
            self._connection = self._connection or Connection(self.name)
            return self._connection

    async def connected(self) -> Connection:
        return self._connection or await in_thread(self.connect)

    def close(self) -> None:
        with self._lock:
            connection, self._connection, self._closed = self._connection, None, True
        try:
            if connection:
                connection.session.close()
        finally:
            self.owned.close()
