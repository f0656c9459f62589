"""How an abort reaches the samples that other clients still hold."""

from typing import NamedTuple

ON_REQUEST = "aborted on request"
AT_A_STOP_STRING = "its client found a stop string"
BY_A_PAUSE = "aborted by a pause"
CUT_BY_AN_UPDATE = "its node was lost, and it may not go on under new weights after a drain or abort pause"

AbortMark = tuple[int, int]
"""A place in the controller's log of aborts: its term, then a count."""


class LoggedAbort(NamedTuple):
    rid: str | None  # None matches any
    message: str


class AbortInquiry(NamedTuple):
    after: AbortMark | None  # None if the client has no sample that an earlier abort could concern


class AbortNews(NamedTuple):
    """The aborts that were logged after the inquiry's mark, oldest first, and the mark to ask with next."""

    mark: AbortMark
    aborts: list[LoggedAbort]
