"""Replies that one client has yet to acknowledge."""

import asyncio
import contextlib
import time

from pdray.protocol.requests import NodeReply

POLL_SECONDS = 3.0
LEASE_SECONDS = 12.0  # a client that has not polled for this long may be dead, so its requests give up their room
KEEP_SECONDS = 600.0  # it may also be busy, so what they had made waits for it


class Outbox:
    """One call takes all that is new. Nothing is dropped until a later call's cursor passes it."""

    def __init__(self, cursor: int) -> None:
        self.is_open = True
        self._replies: list[NodeReply] = []
        self._first = cursor
        self._filled = asyncio.Event()
        self._polled_at = time.monotonic()

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self._polled_at > LEASE_SECONDS

    @property
    def is_spent(self) -> bool:
        return not self.is_open and (not self._replies or time.monotonic() - self._polled_at > KEEP_SECONDS)

    def add(self, reply: NodeReply) -> None:
        if self.is_open:
            self._replies.append(reply)
            self._filled.set()

    async def poll(self, cursor: int) -> tuple[int, list[NodeReply]] | None:
        """Returns the next cursor, with the replies from this one on; or None once it is closed and empty."""
        self._polled_at = time.monotonic()
        if cursor > self._first:
            del self._replies[: cursor - self._first]
            self._first = cursor
        if self.is_spent:
            return None
        if not self._replies:
            self._filled.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._filled.wait()
        return self._first + len(self._replies), list(self._replies)
