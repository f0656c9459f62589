"""Free pages, handed out so that a sequence's pages are adjacent, as those cross UCX in one copy."""

from collections import OrderedDict

EXTENT_PAGES = 16


class FreePages:
    """The pool is cut into extents. A sequence starts on the emptiest, and grows into the rest of it.

    Sequences that took single pages wherever one was free would interleave, until no two were adjacent.
    """

    def __init__(self, num_pages: int, extent_pages: int = EXTENT_PAGES) -> None:
        self._size = size = max(1, min(extent_pages, num_pages // 4))
        self._bits = [0] * -(-num_pages // size)  # of each extent's free pages
        self._by_count: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(size + 1)]
        self._by_count[0] |= dict.fromkeys(range(len(self._bits)))
        self._num_free = 0
        for page in range(num_pages):
            self.give(page)

    def __len__(self) -> int:
        return self._num_free

    @property
    def has_empty_extent(self) -> bool:
        return bool(self._by_count[-1])

    def take_after(self, page: int) -> int | None:
        """The next page, if it is free, and either in the same extent or the start of an empty one."""
        extent, offset = divmod(page + 1, self._size)
        if extent in self._by_count[-1] or (offset and self._bits[extent] >> offset & 1):
            self._flip(page + 1)
            return page + 1
        return None

    def take(self) -> int:
        assert self._num_free
        extent = next(iter(next(extents for extents in reversed(self._by_count) if extents)))
        bits = self._bits[extent]
        self._flip(page := extent * self._size + (bits & -bits).bit_length() - 1)
        return page

    def give(self, page: int) -> None:
        self._flip(page)

    def _flip(self, page: int) -> None:
        extent, offset = divmod(page, self._size)
        before = self._bits[extent].bit_count()
        self._bits[extent] ^= 1 << offset
        after = self._bits[extent].bit_count()
        del self._by_count[before][extent]
        self._by_count[after][extent] = None
        self._num_free += after - before
