"""Gives sequences their pages, sharing every prefix that it safely can."""

from itertools import takewhile
from typing import NamedTuple

from pdray.core.cache.episode_kv import EpisodeKV, KeptKV
from pdray.core.cache.holdings import Copies, Holdings
from pdray.core.cache.host_cache_manager import HostCacheManager
from pdray.core.cache.page_pool import PagePool
from pdray.core.scheduling.prompt import pack
from pdray.core.scheduling.sequence import Sequence
from pdray.policies.admission import Admission
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.requests import Span, Version, clip_spans, extend_spans


class Match(NamedTuple):
    pages: list[int]
    num_tokens: int  # that it need not compute
    wait_for: bytes | None  # a page or a snapshot that another sequence is about to make
    num_on_host: int  # pages that may be loaded after those tokens
    num_common_pages: int  # that are in either tier, or that another sequence is making
    known: float  # the share of the sequence that it is worth coming to this pool for
    kept: KeptKV | None = None  # its episode's own KV, from older weights, if that is what the pages are


class KVCacheManager:
    """A sequence claims the pages that it will make, so others with its prefix wait and it is made once."""

    def __init__(
        self,
        num_pages: int,
        num_host_pages: int = 0,
        num_states: int = 0,
        num_host_states: int = 0,
        episode_versions: int = 0,
    ) -> None:
        self.pool = PagePool(num_pages)
        self.host = HostCacheManager(PagePool(num_host_pages), self.pool)
        self.states = PagePool(num_states, extent_pages=1)  # each is large enough to be copied alone
        self.host_states = HostCacheManager(PagePool(num_host_states, extent_pages=1), self.states)
        self.episodes = EpisodeKV(episode_versions, num_pages)
        self.version = Version()
        self._claims: dict[bytes, Sequence] = {}
        self._tails: dict[bytes, Sequence] = {}

    def set_version(self, version: Version) -> None:
        if version.epoch != self.version.epoch:
            self._forget_device(but=self.episodes.enter_epoch(version.epoch))
            self._forget_host()
            self._claims.clear()
        self.version = version

    def flush(self) -> None:
        self.forget_device()
        self._forget_host()

    def forget_device(self) -> None:
        """The host tier stays, and outlasts a sleep."""
        self.episodes.clear()
        self._forget_device(but=set())

    def is_claimed(self, page_hash: bytes) -> bool:
        return page_hash in self._claims

    def look_up(self, sequence: Sequence) -> Match:
        best = self._look_up_current(sequence)
        for kept in self.episodes.older_than(self.version.epoch, sequence):
            pages = self.pool.match(kept.page_keys[: kept.pages_shared_with(sequence)])
            end = self._usable_end(sequence, kept, len(pages))
            if end > best.num_tokens + best.num_on_host * PAGE_TOKENS:
                best = Match(pages, end, None, 0, len(pages), end / sequence.num_cacheable, kept)
        return best

    def _usable_end(self, sequence: Sequence, kept: KeptKV, num_pages: int) -> int:
        """Where the sequence could begin, with so many of the kept pages in common and still cached."""
        return num_pages * PAGE_TOKENS

    def _look_up_current(self, sequence: Sequence) -> Match:
        sequence.enter_epoch(self.version.epoch)
        hashes = sequence.page_hashes(0, sequence.num_cacheable // PAGE_TOKENS)
        pages = self.pool.match(hashes)
        coming = list(takewhile(self.is_claimed, hashes[len(pages) :]))
        waits = Admission.waits_for_prefix(coming=len(coming), missing=len(hashes) - len(pages))
        num_on_host = len(self.host.pool.match(hashes[len(pages) :]))
        common, wait_for = len(pages) + max(num_on_host, len(coming)), coming[-1] if waits else None
        return Match(pages, len(pages) * PAGE_TOKENS, wait_for, num_on_host, common, common / max(1, len(hashes)))

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        return pages_for(sequence.num_tokens) - len(match.pages) + self.pool.count_unreferenced(match.pages)

    def limit_to_states(self, num_sequences: int) -> int:
        """How many of these further sequences could have a recurrent state, if they need one."""
        return num_sequences

    def attach(self, sequence: Sequence, match: Match, *, is_remote: bool = False) -> None:
        """`is_remote` says that a prefill node will be asked for the rest."""
        self._take_pages(sequence, match)
        sequence.restoring = "wanted" if match.num_on_host else None
        # Marks them as used, or the saves of the steps before their load could evict them first.
        self.host.offer(sequence.page_hashes(len(match.pages), len(match.pages) + match.num_on_host))
        if sequence.num_reusable % PAGE_TOKENS and sequence.request and not (sequence.scoring or match.kept):
            sequence.tail = sequence.tail_hash()
            self._tails.setdefault(sequence.tail, sequence)

    def maker_of_tail(self, sequence: Sequence) -> Sequence | None:
        """A sibling that has or will have the one partly filled page that the sequence lacks."""
        source, end = self._tails.get(sequence.tail or b"", sequence), sequence.num_reusable
        if source is sequence or sequence.num_computed != end - end % PAGE_TOKENS:
            return None
        return source if self.is_current(source) and self.is_current(sequence) else None

    def fork(self, source: Sequence, sequence: Sequence) -> tuple[int, int]:
        """That page, which has been made, and where to copy it. The caller holds both until the copy has ended."""
        end = sequence.num_reusable
        pages = source.pages[end // PAGE_TOKENS], sequence.pages[end // PAGE_TOKENS]
        self.pool.retain(pages)
        sequence.num_computed = end
        extend_spans(sequence.spans, self.version, end)
        return pages

    def take_snapshot(self, sequence: Sequence) -> Copies | None:
        """Only a recurrent state needs one."""
        return None

    def expect_handoff(self, sequence: Sequence) -> None:
        """A prefill node is about to write what the sequence lacks."""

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
        if self.is_current(sequence):
            for page_hash, page in zip(hashes, sequence.pages[sequence.num_indexed : end], strict=True):
                self.pool.index(page_hash, page)
            self.host.offer(hashes)
        sequence.num_indexed = end

    def detach(self, sequence: Sequence) -> Holdings:
        """Returns what the sequence held, which the caller gives back once nothing can touch it."""
        self._drop_claims(sequence, sequence.num_tokens // PAGE_TOKENS)
        if sequence.tail and self._tails.get(sequence.tail) is sequence:
            del self._tails[sequence.tail]
        self.host.offer(sequence.page_hashes(0, sequence.num_indexed))
        held = self._leave(sequence)
        sequence.drop_kv()
        return held

    def hold(self, pages: list[int], state: int | None) -> Holdings:
        held = Holdings(pages=pages, states=[] if state is None else [state])
        self.pool.retain(held.pages)
        self.states.retain(held.states)
        return held

    def give_back(self, held: Holdings) -> None:
        self.pool.release(held.pages)
        self.host.pool.release(held.host_pages)
        self.states.release(held.states)
        self.host_states.pool.release(held.host_states)

    def _leave(self, sequence: Sequence) -> Holdings:
        if sequence.num_indexed and self.episodes.follows(sequence):
            self._keep_for_episode(sequence, sequence.num_indexed * PAGE_TOKENS, [], None)
        return Holdings(sequence.pages)

    def _keep_for_episode(self, sequence: Sequence, end: int, later_keys: list[bytes], snapshot: bytes | None) -> None:
        """`later_keys` are those of the pages that a step may still be writing."""
        keys = []
        for page in sequence.pages[: sequence.num_indexed]:
            if (key := self.pool.hash_of(page)) is None:
                self.pool.index(key := self.episodes.new_key(), page)
            keys.append(key)
        kept = KeptKV(pack(sequence.tokens(0, end)), keys + later_keys, clip_spans(sequence.spans, end), snapshot)
        self.episodes.add(sequence, kept)

    def _forget_device(self, *, but: set[bytes]) -> None:
        self.pool.clear_index(but)
        self.states.clear_index(but)
        self._tails.clear()

    def _forget_host(self) -> None:
        self.host.clear()
        self.host_states.clear()

    def _take_pages(self, sequence: Sequence, match: Match) -> None:
        """Gives the sequence pages for all of its tokens, so a prompt never stalls half computed."""
        self.pool.retain(match.pages)
        sequence.pages = match.pages + self.pool.allocate(pages_for(sequence.num_tokens) - len(match.pages))
        sequence.num_indexed, sequence.num_computed = len(match.pages), match.num_tokens
        if match.kept:  # nothing that it makes on these may serve another, so it claims nothing
            sequence.spans = clip_spans(match.kept.spans, match.num_tokens)
            return
        sequence.spans = [Span(self.version, match.num_tokens)] if match.num_tokens else []
        for page_hash in sequence.page_hashes(len(match.pages), sequence.num_reusable // PAGE_TOKENS):
            self._claims.setdefault(page_hash, sequence)

    def is_current(self, sequence: Sequence) -> bool:
        return {sequence.epoch, *(span.version.epoch for span in sequence.spans)} == {self.version.epoch}

    def _drop_claims(self, sequence: Sequence, end: int) -> list[bytes]:
        hashes = sequence.page_hashes(sequence.num_indexed, end)
        for page_hash in hashes:
            if self._claims.get(page_hash) is sequence:
                del self._claims[page_hash]
        return hashes
