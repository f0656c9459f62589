"""How long a caller that met a full queue is told to wait."""

import math
import time
from collections.abc import Callable

from pdray.protocol.cluster import View
from pdray.protocol.settings import Settings

MAX_SECONDS = 60  # OpenAI's client disregards a longer hint
_SLACK_SECONDS = 5.0


class RetryHint:
    """A second for each full batch in the backlog; or as long again as the queue has been full, if that is more."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_since = self._expected_by = -math.inf

    def on_refusal(self, view: View, settings: Settings) -> int:
        now = self._clock()
        if now > self._expected_by:  # those who were refused have come back and found room
            self._full_since = now
        slots = settings.max_running_requests * settings.dp_attention * max(1, len(view.decode_nodes))
        backlog = max(sum(view.loads.values()), settings.max_queued_requests)  # the view may be a moment old
        seconds = min(MAX_SECONDS, math.ceil(max(backlog / slots, now - self._full_since)))
        self._expected_by = now + seconds + _SLACK_SECONDS
        return seconds
