"""Carries messages to one node."""

import asyncio
import contextlib
import uuid
from collections import deque
from functools import cached_property

from ray.exceptions import RayError

from pdray.policies.backpressure import batch_length
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.events import Event
from pdray.runtime.node_api import DecodeNodeApi
from pdray.runtime.remote import A, Method, P, R, Remote

_RETRY_SECONDS = 0.2


class NodeChannel:
    """In order and once each, until it is closed. What gathers during one call goes in the next ones."""

    def __init__(self, engine: str, to: NodeId, *, hold_until: asyncio.Event | None = None) -> None:
        self._engine, self._to, self._hold_until = engine, to, hold_until
        self._id, self._num_batches = uuid.uuid4().hex, 0
        self._pending: deque[Event] = deque()
        self._num_posted = self._num_delivered = 0
        self._moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @cached_property
    def remote(self) -> Remote[DecodeNodeApi] | None:
        """None if the node has been removed, which the controller will soon announce."""
        with contextlib.suppress(EngineUnavailableError):
            return Remote.find(self._engine, self._to.name)
        return None

    def post(self, message: Event) -> None:
        self._pending.append(message)
        self._num_posted += 1
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send())
            self._task.add_done_callback(lambda _: self._moved.set())

    async def flush(self, timeout: float) -> None:
        """Waits until the node has what was posted so far, or the channel is closed."""
        num_posted = self._num_posted
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._num_delivered < num_posted and self._task and not self._task.done():
                    self._moved.clear()
                    await self._moved.wait()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _send(self) -> None:
        if self._hold_until:
            await self._hold_until.wait()
        while self._pending and (remote := self.remote):
            batch = [self._pending.popleft() for _ in range(batch_length(self._pending))]
            self._num_batches += 1
            await with_retries(remote, DecodeNodeApi.deliver, self._to.incarnation, self._id, self._num_batches, batch)
            self._num_delivered += len(batch)
            self._moved.set()


async def with_retries(remote: Remote[A], method: Method[A, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
    """Only the controller decides that a node is dead, so a call is repeated until its task is cancelled."""
    while True:
        try:
            return await remote.call(method, *arguments, **keywords)
        except RayError:
            await asyncio.sleep(_RETRY_SECONDS)
