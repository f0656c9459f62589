"""Tells which of a client's samples are older than the aborts that it hears of."""

from collections.abc import Hashable

from pdray.protocol.aborts import AbortInquiry, AbortMark, AbortNews


class AbortWatch:
    """A client reads the controller's log of aborts, one inquiry at a time, and no sample waits for an answer.

    A sample that existed when one inquiry was sent is older than every abort that a later one brings. That needs no
    clock, so an abort never reaches a sample that was made after it, however late its client hears.
    """

    def __init__(self) -> None:
        self.num_answers = 0
        self._mark: AbortMark = (0, 0)
        self._new: set[Hashable] = set()
        self._asking: set[Hashable] | None = None  # those that were new when the open inquiry was sent
        self._older: set[Hashable] = set()
        self._is_hurried = False

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    @property
    def is_asking(self) -> bool:
        return self._asking is not None

    def add(self, sample: Hashable) -> None:
        self._new.add(sample)

    def remove(self, sample: Hashable) -> None:
        for samples in (self._new, self._asking or set(), self._older):
            samples.discard(sample)

    def is_older(self, sample: Hashable) -> bool:
        """Than the aborts in the next answer."""
        return sample in self._older

    def hurry(self) -> int:
        """Makes an inquiry due for the new samples. Returns `num_answers` as it will be once all count as older."""
        self._is_hurried |= self.has_new
        return self.num_answers + (self._asking is not None) + self._is_hurried

    def take_inquiry(self, last_abort: AbortMark) -> AbortInquiry | None:
        if self._asking is not None or not (self._is_hurried or (self._older and last_abort > self._mark)):
            return None
        self._asking, self._new, self._is_hurried = self._new, set(), False
        return AbortInquiry(self._mark if self._older else None)

    def on_answer(self, news: AbortNews) -> None:
        assert self._asking is not None
        self._older |= self._asking
        self._mark, self._asking = news.mark, None
        self.num_answers += 1
