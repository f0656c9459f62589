"""The prefix cache's second tier: copies of pages, or of states, in host memory."""

from collections import OrderedDict
from collections.abc import Sequence

from pdray.core.cache.page_pool import PagePool


class HostCacheManager:
    """A page is saved soon after it is made. Were it saved on eviction, its next owner would have to wait for that.

    Steps make the copies, in order, so a page is indexed here as soon as its save is planned.
    """

    def __init__(self, pool: PagePool, device: PagePool) -> None:
        self.pool = pool
        self.num_saved = self.num_loaded = 0
        self._device = device
        self._unsaved: OrderedDict[bytes, None] = OrderedDict()

    def offer(self, hashes: Sequence[bytes]) -> None:
        """Marks these pages of one prefix as just used, and queues the saves of those that are not here."""
        if not self.pool.num_pages:
            return
        here = [page for page_hash in hashes for page in self.pool.match([page_hash])]
        self.pool.retain(here)
        self.pool.release(here)
        self._unsaved |= {page_hash: None for page_hash in hashes if not self.pool.match([page_hash])}

    def plan_saves(self, most: int) -> list[tuple[int, int]]:
        """Pairs of a device page and a host page. The caller holds both until the copy has ended."""
        sources: dict[bytes, int] = {}
        while self._unsaved and len(sources) < min(most, self.pool.num_available):
            page_hash, _ = self._unsaved.popitem(last=False)
            for page in self._device.match([page_hash]):  # unless it has been evicted meanwhile
                sources[page_hash] = page
        destinations = self.pool.allocate(len(sources))
        for page_hash, page in zip(sources, destinations, strict=True):
            self.pool.index(page_hash, page)
        self._device.retain(sources.values())
        self.num_saved += len(sources)
        return list(zip(sources.values(), destinations, strict=True))

    def plan_load(self, hashes: Sequence[bytes]) -> list[int]:
        """The host pages of the longest prefix that is here. The caller holds them until the copy has ended."""
        pages = self.pool.match(hashes)
        self.pool.retain(pages)
        self.num_loaded += len(pages)
        return pages

    def clear(self) -> None:
        self.pool.clear_index()
        self._unsaved.clear()
