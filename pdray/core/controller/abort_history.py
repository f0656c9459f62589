"""The aborts that callers have asked for, in order, for clients to read."""

from collections import deque
from itertools import takewhile

from pdray.protocol.aborts import BY_A_PAUSE, AbortInquiry, AbortMark, AbortNews, LoggedAbort

_MAX_ENTRIES = 1 << 16  # only a client that is stopped falls behind at all


class AbortHistory:
    def __init__(self, term: int) -> None:
        self.last: AbortMark = (0, 0)  # of the newest entry
        self._end: AbortMark = (term, 0)
        self._entries: deque[tuple[AbortMark, LoggedAbort]] = deque(maxlen=_MAX_ENTRIES)

    def recall_pause(self, mark: AbortMark) -> None:
        """An earlier controller's last abort pause, which a client may have yet to hear of."""
        self.last = mark
        self._entries.append((mark, LoggedAbort(None, BY_A_PAUSE)))

    def add(self, rid: str | None, message: str) -> AbortMark:
        if rid is None:
            self._entries.clear()
        self.last = self._end = self._end[0], self._end[1] + 1
        self._entries.append((self.last, LoggedAbort(rid, message)))
        return self.last

    def read(self, inquiry: AbortInquiry) -> AbortNews:
        after = inquiry.after or self._end
        newer = [abort for _, abort in takewhile(lambda entry: entry[0] > after, reversed(self._entries))]
        return AbortNews(self._end, newer[::-1])
