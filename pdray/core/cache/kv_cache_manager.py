"""Gives sequences their pages, sharing every prefix that it safely can."""

from itertools import takewhile
from typing import NamedTuple

from pdray.core.cache.host_cache_manager import HostCacheManager
from pdray.core.cache.page_pool import PagePool
from pdray.core.scheduling.sequence import Sequence
from pdray.policies.admission import Admission
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.requests import Span, Version, extend_spans


class Match(NamedTuple):
    pages: list[int]
    wait_for: bytes | None  # a page that another sequence is about to make
    num_on_host: int  # of the pages that follow
    num_coming: int  # of those, from the host tier or from another sequence

    @property
    def num_tokens(self) -> int:
        return len(self.pages) * PAGE_TOKENS


class KVCacheManager:
    """A sequence claims the pages that it will make, so others with its prefix wait and it is made once."""

    def __init__(self, num_pages: int, num_host_pages: int = 0) -> None:
        self.pool = PagePool(num_pages)
        self.host = HostCacheManager(num_host_pages, self.pool)
        self.version = Version()
        self._claims: dict[bytes, Sequence] = {}
        self._tails: dict[bytes, Sequence] = {}

    def set_version(self, version: Version) -> None:
        if version.epoch != self.version.epoch:
            self.flush()
            self._claims.clear()
        self.version = version

    def flush(self) -> None:
        self.forget_device()
        self.host.clear()

    def forget_device(self) -> None:
        """The host tier stays, and outlasts a sleep."""
        self.pool.clear_index()
        self._tails.clear()

    def is_claimed(self, page_hash: bytes) -> bool:
        return page_hash in self._claims

    def look_up(self, sequence: Sequence) -> Match:
        sequence.enter_epoch(self.version.epoch)
        hashes = sequence.page_hashes(0, sequence.num_cacheable // PAGE_TOKENS)
        pages = self.pool.match(hashes)
        coming = list(takewhile(self.is_claimed, hashes[len(pages) :]))
        waits = Admission.waits_for_prefix(pages_coming=len(coming), pages_missing=len(hashes) - len(pages))
        num_on_host = len(self.host.pool.match(hashes[len(pages) :]))
        return Match(pages, coming[-1] if waits else None, num_on_host, max(num_on_host, len(coming)))

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        return pages_for(sequence.num_tokens) - len(match.pages) + self.pool.count_unreferenced(match.pages)

    def attach(self, sequence: Sequence, match: Match) -> None:
        """Gives the sequence pages for all of its tokens, so a prompt never stalls half computed."""
        self.pool.retain(match.pages)
        sequence.pages = match.pages + self.pool.allocate(pages_for(sequence.num_tokens) - len(match.pages))
        sequence.restoring = "wanted" if match.num_on_host else None
        # Marks them as used, or the saves of the steps before their load could evict them first.
        self.host.offer(sequence.page_hashes(len(match.pages), len(match.pages) + match.num_on_host))
        sequence.num_indexed, sequence.num_computed = len(match.pages), match.num_tokens
        sequence.spans = [Span(self.version, match.num_tokens)] if match.pages else []
        for page_hash in sequence.page_hashes(len(match.pages), sequence.num_reusable // PAGE_TOKENS):
            self._claims.setdefault(page_hash, sequence)
        if sequence.num_reusable % PAGE_TOKENS and sequence.request and not sequence.scoring:
            sequence.tail = sequence.tail_hash()
            self._tails.setdefault(sequence.tail, sequence)

    def maker_of_tail(self, sequence: Sequence) -> Sequence | None:
        """A sibling that has or will have the one partly filled page that the sequence lacks."""
        source, end = self._tails.get(sequence.tail or b"", sequence), sequence.num_reusable
        if source is sequence or sequence.num_computed != end - end % PAGE_TOKENS:
            return None
        return source if self._is_current(source) and self._is_current(sequence) else None

    def fork(self, source: Sequence, sequence: Sequence) -> tuple[int, int]:
        """That page, which has been made, and where to copy it. The caller holds both until the copy has ended."""
        end = sequence.num_reusable
        pages = source.pages[end // PAGE_TOKENS], sequence.pages[end // PAGE_TOKENS]
        self.pool.retain(pages)
        sequence.num_computed = end
        extend_spans(sequence.spans, self.version, end)
        return pages

    def receive(self, sequence: Sequence, spans: list[Span]) -> bool:
        """Takes in the KV that a prefill node wrote, unless it was made on another prefix than this node's.

        That happens when an in-place update falls between this node's look in its cache and that node's.
        """
        if sequence.num_computed and (spans[0].version.epoch != sequence.epoch or spans[0].end < sequence.num_computed):
            return False
        for span in spans:
            if span.end > sequence.num_computed:
                extend_spans(sequence.spans, span.version, span.end)
        sequence.num_computed = sequence.num_reusable
        self.publish(sequence, sequence.num_computed)
        return True

    def publish(self, sequence: Sequence, num_written: int) -> None:
        """Indexes newly filled pages, if they and their whole prefix come from the current weights."""
        end = num_written // PAGE_TOKENS
        if end == sequence.num_indexed:
            return
        hashes = self._drop_claims(sequence, end)
        if self._is_current(sequence):
            for page_hash, page in zip(hashes, sequence.pages[sequence.num_indexed : end], strict=True):
                self.pool.index(page_hash, page)
            self.host.offer(hashes)
        sequence.num_indexed = end

    def detach(self, sequence: Sequence) -> list[int]:
        """Returns the sequence's pages, which the caller releases once nothing can touch them."""
        self._drop_claims(sequence, sequence.num_tokens // PAGE_TOKENS)
        if sequence.tail and self._tails.get(sequence.tail) is sequence:
            del self._tails[sequence.tail]
        self.host.offer(sequence.page_hashes(0, sequence.num_indexed))
        pages = sequence.pages
        sequence.drop_kv()
        return pages

    def _is_current(self, sequence: Sequence) -> bool:
        return {sequence.epoch, *(span.version.epoch for span in sequence.spans)} == {self.version.epoch}

    def _drop_claims(self, sequence: Sequence, end: int) -> list[bytes]:
        hashes = sequence.page_hashes(sequence.num_indexed, end)
        for page_hash in hashes:
            if self._claims.get(page_hash) is sequence:
                del self._claims[page_hash]
        return hashes
