"""The samples of one call, between the session that fills them and the caller that reads them."""

import time
from collections.abc import Callable, Iterator

from pdray.client.sample import Sample
from pdray.protocol.results import Result

READ_TIMEOUT = 60.0

Delivery = list[Result] | Exception


class GenerateCall:
    def __init__(self, samples: list[Sample], deliver: Callable[[Delivery], object]) -> None:
        self.samples, self.deliver = samples, deliver
        self.unfinished = len(samples)
        self._handed_over_at: float | None = None

    @property
    def is_neglected(self) -> bool:
        """Whether the caller took a piece long ago, and has not come back for another."""
        since = self._handed_over_at
        return since is not None and time.monotonic() - since > READ_TIMEOUT

    def read(self, delivery: Delivery) -> Iterator[Result]:
        if isinstance(delivery, Exception):
            raise delivery
        for piece in delivery:
            self.unfinished -= piece.finish_reason is not None
            self._handed_over_at = time.monotonic()
            yield piece
            self._handed_over_at = None
