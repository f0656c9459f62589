"""Outputs that one client has yet to acknowledge."""

import asyncio
import contextlib
import time

from pdray.protocol.requests import Output, Refused

POLL_SECONDS = 3.0
LEASE_SECONDS = 12.0  # a client that has not polled for this long is taken for dead


class Outbox:
    """One call takes all that is new. Nothing is dropped until a later call's cursor passes it."""

    def __init__(self) -> None:
        self._outputs: list[Output | Refused] = []
        self._first = 0
        self._filled = asyncio.Event()
        self._polled_at = time.monotonic()

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self._polled_at > LEASE_SECONDS

    def add(self, output: Output | Refused) -> None:
        self._outputs.append(output)
        self._filled.set()

    async def poll(self, cursor: int) -> tuple[int, list[Output | Refused]]:
        """Returns the next cursor, with the outputs from this one on."""
        self._polled_at = time.monotonic()
        if cursor > self._first:
            del self._outputs[: cursor - self._first]
            self._first = cursor
        if not self._outputs:
            self._filled.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._filled.wait(), POLL_SECONDS)
        return self._first + len(self._outputs), list(self._outputs)
