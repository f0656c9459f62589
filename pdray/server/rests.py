"""Times the rests that a busy gateway's streams take between their writes."""

import asyncio

from pdray.policies.pacing import WritePace

_TICK_SECONDS = 0.01


class Rests:
    """A rest ends early, at a tick, so that many streams share a timer and a pass of the event loop."""

    def __init__(self) -> None:
        self._pace = WritePace()
        self._ends: dict[float, asyncio.Event] = {}

    def after_write(self) -> asyncio.Event | None:
        """What is set when the stream may write again, or None if it may at once."""
        loop = asyncio.get_running_loop()
        now = loop.time()
        tick = (now + self._pace.rest_after_write(now)) // _TICK_SECONDS * _TICK_SECONDS
        if tick <= now:
            return None
        if tick not in self._ends:
            self._ends[tick] = asyncio.Event()
            loop.call_at(tick, lambda: self._ends.pop(tick).set())
        return self._ends[tick]
