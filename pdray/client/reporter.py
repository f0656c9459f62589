"""Carries a client's counts to the controller."""

import asyncio
import contextlib

import ray
from ray.exceptions import RayError

from pdray.client.control import ControllerClient
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import Readings
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.node_channel import with_retries

_GATHER_SECONDS = 2.0  # a call through Ray takes milliseconds of processor time at each end


class Reporter:
    """One batch is on its way at a time, and is kept until it is safe. Meanwhile the next adds up in `tally`."""

    def __init__(self, control: ControllerClient, client: str) -> None:
        self.tally = Tally()
        self._controller, self._client = control.remote, client
        self._unconfirmed: Readings = {}
        self._number = 0
        self._task: asyncio.Task[None] | None = None

    def send_soon(self) -> None:
        if self.tally.readings and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._send())

    async def finish(self, patience: float) -> None:
        if self._task:
            self._task.cancel()
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(patience):
                for number, batch in enumerate((self._unconfirmed, self.tally.readings), start=self._number):
                    if batch and ray.is_initialized():  # otherwise Ray would start a cluster of its own accord
                        await self._controller.call(ControllerApi.record, self._client, number, batch, False)

    async def _send(self) -> None:
        while self.tally.readings:
            await asyncio.sleep(_GATHER_SECONDS)
            if not ray.is_initialized():
                return
            self._number += 1
            self._unconfirmed, self.tally.readings = self.tally.readings, {}
            await with_retries(
                self._controller, ControllerApi.record, self._client, self._number, self._unconfirmed, True
            )
            self._unconfirmed = {}
