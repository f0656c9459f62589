"""Who holds each page of a pool, whether of KV or of recurrent states."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from itertools import takewhile

from pdray.core.cache.free_pages import EXTENT_PAGES, FreePages


class PagePool:
    """A page is free, in use (it has references) or cached (it has none, but is in the prefix index)."""

    def __init__(self, num_pages: int, extent_pages: int = EXTENT_PAGES) -> None:
        self.num_pages = num_pages
        self.num_vacated = 0  # times that a page has lost its last reference
        self._references = [0] * num_pages
        self._free = FreePages(num_pages, extent_pages)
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

    @property
    def hashes(self) -> Iterable[bytes]:
        return self._page_of.keys()

    def allocate(self, count: int, after: int | None = None) -> list[int]:
        """Pages that are adjacent as far as they can be, to each other and to the page `after`."""
        pages = []
        for _ in range(count):
            if after is None or (after := self._free.take_after(after)) is None:
                while self._should_evict():
                    self._evict(next(iter(self._cached)))
                after = self._free.take()
            self._references[after] = 1
            pages.append(after)
        return sorted(pages)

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
            self.num_vacated += 1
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
        """It replaces an equal page that nobody uses, which would be evicted sooner and break the prefix."""
        if (older := self._page_of.get(page_hash, -1)) in self._cached:
            self._evict(older)
        if page_hash not in self._page_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def hash_of(self, page: int) -> bytes | None:
        return self._hash_of.get(page)

    def clear_index(self, but: Container[bytes] = ()) -> None:
        """Forgets every prefix. Pages in use stay with their holders."""
        self._hash_of = {page: page_hash for page, page_hash in self._hash_of.items() if page_hash in but}
        self._page_of = {page_hash: page for page, page_hash in self._hash_of.items()}
        for page in [page for page in self._cached if page not in self._hash_of]:
            del self._cached[page]
            self._free.give(page)

    def _should_evict(self) -> bool:
        """Gives up to a third of a large cache early, oldest first, for the sake of an empty extent."""
        return not self._free.has_empty_extent and len(self._free) < max(1, len(self._cached) // 2 - 2 * EXTENT_PAGES)

    def _evict(self, page: int) -> None:
        del self._cached[page], self._page_of[self._hash_of.pop(page)]
        self._free.give(page)
