"""Remembers aborts for the calls that had begun, but whose samples were not yet submitted."""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from pdray.client.sample import Sample


@dataclass(eq=False, repr=False)
class Mark:
    """One abort. It links only to the next, so it is forgotten once no call is older than it."""

    rid: str | None = None  # None matches any
    message: str = ""
    next: "Mark | None" = None


class AbortLog:
    def __init__(self) -> None:
        self.latest = Mark()
        self._began_at = weakref.WeakKeyDictionary[Sample, Mark]()  # by a call's first sample
        self._lock = threading.Lock()

    def add(self, rid: str | None, message: str) -> None:
        with self._lock:
            self.latest.next = Mark(rid, message)
            self.latest = self.latest.next

    def track(self, samples: list[Sample], began_at: Mark) -> None:
        """`began_at` is what `latest` was when their call began."""
        if samples:
            self._began_at[samples[0]] = began_at

    def missed_by(self, samples: list[Sample]) -> Iterator[tuple[Sample, str]]:
        """Those of a call's samples that have been aborted since it began, each with the reason."""
        mark, messages = self._began_at.pop(samples[0], None), {}
        while mark := mark and mark.next:
            messages[mark.rid] = mark.message
        for sample in samples if messages else ():
            if message := messages.get(sample.request.rid) or messages.get(None):
                yield sample, message
