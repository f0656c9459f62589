"""Runs the work of reading calls off the event loop, where a heavy call cannot hold up the ordinary ones."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping, Sized
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from pdray.protocol.params import SamplingParams

_HEAVY_SIZE = 1 << 19  # characters or token ids
_SIZE_OF_ITEM = 64  # of anything else, such as a prompt or a message

R = TypeVar("R")


class MustWaitError(Exception):
    """Work raises this to leave its lane. It is run again from the start, once `wait` has returned."""

    def __init__(self, wait: Callable[[], object]) -> None:
        self.wait = wait


class Intake:
    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(4, thread_name_prefix="pdray-intake")
        # One at a time: that bounds their memory, and each more would take turns at the GIL from the event loop.
        self._heavy = ThreadPoolExecutor(1, thread_name_prefix="pdray-heavy-intake")
        self._waiting = ThreadPoolExecutor(64, thread_name_prefix="pdray-waiting-intake")
        self._under_way: set[Future[Any]] = set()

    async def run(self, work: Callable[[], R], *inputs: object) -> R:
        """The `inputs` show how much work it is. Cancelling this drops work that has not begun."""
        lane, outcome = self._heavy if is_heavy(*inputs) else self._ordinary, Future[R]()
        lane.submit(self._attempt, lane, work, outcome)
        self._under_way.add(outcome)
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            self._under_way.discard(outcome)

    def _attempt(
        self,
        lane: ThreadPoolExecutor,
        work: Callable[[], R],
        outcome: Future[R],
        wait: Callable[[], object] | None = None,
    ) -> None:
        if outcome.cancelled():
            return
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                if wait:
                    wait()
                    lane.submit(self._attempt, lane, work, outcome)
                    return
                try:
                    outcome.set_result(work())
                except MustWaitError as error:
                    self._waiting.submit(self._attempt, lane, work, outcome, error.wait)
            except BaseException as error:
                outcome.set_exception(error)

    async def catch_up(self) -> None:
        """Waits for the work that was given before. On one event loop, those who gave it go on first."""
        if earlier := self._under_way.copy():
            ends = [asyncio.wrap_future(outcome) for outcome in earlier]
            await asyncio.shield(asyncio.gather(*ends, return_exceptions=True))

    def close(self) -> None:
        for lane in self._ordinary, self._heavy, self._waiting:
            lane.shutdown(wait=False)


def is_heavy(*inputs: object) -> bool:
    """It takes a few milliseconds at most, whatever their size."""
    size, unseen = 0, list(inputs)
    while unseen:
        value = unseen.pop()
        parts = vars(value) if isinstance(value, SamplingParams) else value
        if isinstance(parts, Mapping) or (isinstance(parts, list | tuple) and parts and type(parts[0]) is not int):
            size += _SIZE_OF_ITEM * len(parts)
            if size <= _HEAVY_SIZE:
                unseen += parts.values() if isinstance(parts, Mapping) else parts
        elif hasattr(value, "shape"):
            size += math.prod(value.shape)
        elif isinstance(value, Sized):
            size += len(value)
        if size > _HEAVY_SIZE:
            return True
    return False
