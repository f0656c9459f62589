"""Who holds each page of the KV pool."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from pdray.core.free_runs import FreeRuns


class PagePool:
    """A page is free, in use (it has references) or cached (it has none, but is in the prefix index)."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._references = [0] * num_pages
        self._free = FreeRuns(num_pages)
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_in_use(self) -> int:
        return self.num_pages - self.num_available

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
            self._free.give(page)
        pages = self._free.take(count)
        for page in pages:
            self._references[page] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._references[page]:
                del self._cached[page]
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that eviction shortens a prefix rather than beheading it.
        for page in reversed(pages):
            assert self._references[page] > 0
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_of:
                self._cached[page] = None
            else:
                self._free.give(page)

    def count_unreferenced(self, pages: Iterable[int]) -> int:
        return sum(page in self._cached for page in pages)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest indexed prefix."""
        return [self._page_of[page_hash] for page_hash in takewhile(self._page_of.__contains__, hashes)]

    def index(self, page_hash: bytes, page: int) -> None:
        if page_hash not in self._page_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def clear_index(self) -> None:
        """Forgets every prefix. Pages in use stay with their holders."""
        for page in self._cached:
            self._free.give(page)
        self._cached.clear()
        self._page_of.clear()
        self._hash_of.clear()
