"""The samples of one call, between the session that fills them and the caller that reads them."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Mapping

from pdray.client.sample import Sample
from pdray.protocol.results import JoinedPieces, Result

_UNREAD_STEPS = 64
_TYPICAL_BATCH = 256

_Waiter = threading.Event | asyncio.Future[None]


class GenerateCall:
    """A reader that falls behind gets fewer, larger pieces, so what waits for it is little more than its results."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.unfinished = len(samples)  # as far as the reader has got
        self._most_unread = len(samples) + _UNREAD_STEPS * min(len(samples), _TYPICAL_BATCH)
        self._lock = threading.Lock()
        self._unread: list[Result] = []
        self._error: Exception | None = None
        self._waiter: _Waiter | None = None

    def read(self) -> list[Result]:
        """Waits for pieces, and takes all that there are."""
        if self._must_wait(arrived := threading.Event()):
            arrived.wait()
        return self._take()

    async def read_async(self, after: asyncio.Event | None = None) -> list[Result]:
        """Pieces gather until `after` is set."""
        if after and not after.is_set():
            await after.wait()
        elif self._unread:
            await asyncio.sleep(0)  # or a reader that is behind would never give way
        if not self._unread and self._must_wait(arrived := asyncio.get_running_loop().create_future()):
            await arrived
        return self._take()

    def put(self, delivery: list[Result] | Exception) -> _Waiter | None:
        """Returns what must be set to wake the reader. An error is the last delivery."""
        with self._lock:
            if isinstance(delivery, Exception):
                self._error = delivery
            else:
                self._unread += delivery
                if len(self._unread) > self._most_unread:
                    self._unread = JoinedPieces(self._unread).results()
            waiter, self._waiter = self._waiter, None
        return waiter

    def _must_wait(self, waiter: _Waiter) -> bool:
        with self._lock:
            if self._unread or self._error:
                return False
            self._waiter = waiter
            return True

    def _take(self) -> list[Result]:
        with self._lock:
            pieces, self._unread, error = self._unread, [], self._error
        if error and not pieces:
            raise error
        for piece in pieces:
            self.unfinished -= piece.finish_reason is not None
        return pieces


def deliver(deliveries: Mapping[GenerateCall, list[Result] | Exception]) -> None:
    """Wakes each event loop once, however many of its readers there are, as each wake is a system call."""
    futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call, delivery in deliveries.items():
        if isinstance(waiter := call.put(delivery), threading.Event):
            waiter.set()
        elif waiter is not None:
            futures[waiter.get_loop()].append(waiter)
    for loop, waiting in futures.items():
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(_wake, waiting)


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
