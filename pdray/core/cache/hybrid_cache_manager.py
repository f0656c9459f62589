"""The prefix cache of a model that has recurrent layers beside its attention."""

from itertools import chain

from pdray.core.cache.episode_kv import KeptKV
from pdray.core.cache.holdings import Copies, Holdings
from pdray.core.cache.kv_cache_manager import KVCacheManager, Match
from pdray.core.cache.snapshot_keys import SnapshotPositions, snapshot_key
from pdray.core.scheduling.prompt import pack
from pdray.core.scheduling.sequence import Sequence
from pdray.policies.admission import Admission
from pdray.policies.snapshots import snapshot_positions, states_kept_for_snapshots
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.requests import Span


class HybridCacheManager(KVCacheManager):
    """A state cannot be rewound, so a sequence can begin only at a snapshot that has all of its KV.

    A snapshot is a state that nothing advances any more and, unless it falls on a page's end, the partly filled page.
    Both have one key, each in its own pool, and are evicted and saved to the host tier like any page.
    """

    def __init__(
        self, num_pages: int, num_host_pages: int, num_states: int, num_host_states: int, episode_versions: int = 0
    ) -> None:
        assert num_states >= 2, "a sequence needs its own state, and the snapshot that it begins at"
        super().__init__(num_pages, num_host_pages, num_states, num_host_states, episode_versions)
        self._positions = SnapshotPositions()

    def _usable_end(self, sequence: Sequence, kept: KeptKV, num_pages: int) -> int:
        assert kept.snapshot_key is not None
        end = kept.spans[-1].end
        is_prefix = end <= sequence.num_cacheable and pack(sequence.tokens(0, end)) == kept.packed
        return end if is_prefix and self._is_on_device(sequence, kept.snapshot_key, end, num_pages) else 0

    def _look_up_current(self, sequence: Sequence) -> Match:
        kv = super()._look_up_current(sequence)
        start, awaited = 0, None
        for position in self._positions.within(sequence, sequence.num_cacheable):
            key = snapshot_key(sequence, position)
            if self._is_on_device(sequence, key, position, len(kv.pages)):
                start = position
                break
            if self.is_claimed(key):
                awaited = awaited or (position, key)
            elif self._is_in_either_tier(sequence, key, position, kv):
                start = position
                break
        coming, key = awaited or (start, b"")
        waits = Admission.waits_for_prefix(coming=coming - start, missing=sequence.num_cacheable - start)
        return kv._replace(
            pages=kv.pages[: start // PAGE_TOKENS],
            num_tokens=start,
            num_on_host=0,
            wait_for=key if waits else None,
            known=max(coming, len(kv.pages) * PAGE_TOKENS) / max(1, sequence.num_cacheable),
        )

    def pages_needed(self, sequence: Sequence, match: Match) -> int:
        tail = self.pool.match([_key_of(sequence, match)])
        return super().pages_needed(sequence, match) + self.pool.count_unreferenced(tail)

    def limit_to_states(self, num_sequences: int) -> int:
        return min(num_sequences, max(0, self.states.num_available - states_kept_for_snapshots(self.states.num_pages)))

    def attach(self, sequence: Sequence, match: Match, *, is_remote: bool = False) -> None:
        if is_remote:
            # The state comes from the prefill node, along with a last page. The KV before that needs no snapshot.
            limit = min(sequence.num_cacheable, sequence.num_reusable - 1) // PAGE_TOKENS
            pages = self.pool.match(sequence.page_hashes(0, limit))
            match = match._replace(pages=pages, num_tokens=len(pages) * PAGE_TOKENS)
        start = match.num_tokens
        sources = self._hold_snapshot(sequence, match) if start and not is_remote else None
        self._take_pages(sequence, match)
        [sequence.state] = self.states.allocate(1)
        if sources:
            sequence.restore, sequence.restoring = self._copies_from(sources, sequence, match), "wanted"
        if match.kept:
            return

        group_start = min(sequence.num_cacheable, sequence.prompt_end)
        common = match.num_common_pages * PAGE_TOKENS
        due = snapshot_positions(start=start, common=common, prompt_end=sequence.prompt_end, group_start=group_start)
        if sequence.restore and sequence.restore.uses_host_tier and start == group_start:
            due.insert(0, start)  # so that a group loads it once
        for position in due:
            key = sequence.snapshots_due[position] = snapshot_key(sequence, position)
            self._claims.setdefault(key, sequence)
            self._note(key)

    def expect_handoff(self, sequence: Sequence) -> None:
        sequence.awaits_state = True
        self._skip_snapshots(sequence, [due for due in sequence.snapshots_due if due < sequence.num_reusable])

    def receive(self, sequence: Sequence, spans: list[Span]) -> bool:
        fits = super().receive(sequence, spans)
        sequence.awaits_state = not fits
        return fits

    def take_snapshot(self, sequence: Sequence) -> Copies | None:
        """The copies for the one that is due now. It is skipped if there is no room, or if the weights have changed."""
        assert sequence.state is not None
        position = sequence.num_computed
        has_room = self.states.num_available and (self.pool.num_available or not position % PAGE_TOKENS)
        if not (has_room and self.is_current(sequence)):
            self._skip_snapshots(sequence, [position])
            return None
        key, held = sequence.snapshots_due.pop(position), Holdings(states=self.states.allocate(1))
        held.new_states[key] = held.states[0]
        copies = Copies(state_forks=[(sequence.state, held.states[0])], held=held)
        if position % PAGE_TOKENS:
            held.pages = self.pool.allocate(1)
            held.new_pages[key] = held.pages[0]
            copies.forks.append((sequence.pages[position // PAGE_TOKENS], held.pages[0]))
        return copies

    def publish(self, sequence: Sequence, num_written: int) -> None:
        super().publish(sequence, num_written)
        if sequence.request is None and num_written == sequence.num_tokens:  # its state will advance no further
            self._index(self._as_snapshot(sequence))
            self._skip_snapshots(sequence, list(sequence.snapshots_due))

    def detach(self, sequence: Sequence) -> Holdings:
        self._skip_snapshots(sequence, list(sequence.snapshots_due))
        if sequence.restore:
            self.give_back(sequence.restore.held)
        return super().detach(sequence)

    def give_back(self, held: Holdings) -> None:
        self._index(held)
        super().give_back(held)

    def _leave(self, sequence: Sequence) -> Holdings:
        """Its state becomes a snapshot, at no cost, for a conversation's next turn or its own return."""
        assert sequence.state is not None
        held = self._as_snapshot(sequence)
        if held.new_states and self.episodes.follows(sequence):
            (key,) = held.new_states
            later_keys = [page_key for page_key in held.new_pages if page_key != key]
            self._keep_for_episode(sequence, sequence.num_computed, later_keys, key)
        held.states = [sequence.state]
        # Its last page is evicted last, as the snapshot needs it and the host tier has yet to save it.
        *earlier, last = sequence.pages
        held.pages = [last, *earlier]
        return held

    def _is_on_device(self, sequence: Sequence, key: bytes, position: int, num_pages: int) -> bool:
        has_tail = not position % PAGE_TOKENS or (self.pool.match([key]) and self._has_page_to_spare(sequence))
        return bool(has_tail and position // PAGE_TOKENS <= num_pages and self.states.match([key]))

    def _is_in_either_tier(self, sequence: Sequence, key: bytes, position: int, kv: Match) -> bool:
        if position // PAGE_TOKENS > len(kv.pages) + kv.num_on_host:
            return False
        has_tail = self._has_page_to_spare(sequence) if self.pool.match([key]) else self.host.pool.match([key])
        has_state = self.states.match([key]) or self.host_states.pool.match([key])
        return bool(has_state and (has_tail or not position % PAGE_TOKENS))

    def _has_page_to_spare(self, sequence: Sequence) -> bool:
        """One that fills the pool would wait for ever for room to hold a snapshot's page as well."""
        return pages_for(sequence.num_tokens) < self.pool.num_pages

    def _hold_snapshot(self, sequence: Sequence, match: Match) -> Holdings:
        """Part of one is of no use, so it is held from now on, and not only once its copies are planned."""
        key = _key_of(sequence, match)
        held = Holdings(pages=self.pool.match([key]), states=self.states.match([key]))
        self.pool.retain(held.pages)
        self.states.retain(held.states)
        missing = sequence.page_hashes(len(match.pages), match.num_tokens // PAGE_TOKENS)
        if match.num_tokens % PAGE_TOKENS:
            self.host.offer([key])
            missing += [] if held.pages else [key]
        held.host_pages = self.host.plan_load(missing)
        self.host_states.offer([key])
        held.host_states = [] if held.states else self.host_states.plan_load([key])
        return held

    def _copies_from(self, held: Holdings, sequence: Sequence, match: Match) -> Copies:
        assert sequence.state is not None
        return Copies(
            forks=[(page, sequence.pages[match.num_tokens // PAGE_TOKENS]) for page in held.pages],
            loads=list(zip(held.host_pages, sequence.pages[len(match.pages) :], strict=False)),
            state_forks=[(state, sequence.state) for state in held.states],
            state_loads=[(state, sequence.state) for state in held.host_states],
            held=held,
        )

    def _as_snapshot(self, sequence: Sequence) -> Holdings:
        """What the sequence's own pages and state may be indexed as, once its steps have ended."""
        assert sequence.state is not None
        end = sequence.num_computed
        # A step that was planned ahead may be running a token that nobody knows yet.
        is_known = 0 < end <= sequence.num_tokens and not (sequence.restore or sequence.awaits_state)
        first = sequence.num_indexed
        if is_known and self.is_current(sequence):
            key, keys = snapshot_key(sequence, end), sequence.page_hashes(first, end // PAGE_TOKENS)
        elif is_known and self.episodes.follows(sequence):
            key, *keys = (self.episodes.new_key() for _ in range(first, end // PAGE_TOKENS + 1))
        else:
            return Holdings()
        keys += [key] if end % PAGE_TOKENS else []
        new_pages = dict(zip(keys, sequence.pages[first:], strict=False))
        return Holdings(new_pages=new_pages, new_states={key: sequence.state})

    def _index(self, held: Holdings) -> None:
        for key, state in held.new_states.items():
            for page_key, page in held.new_pages.items():
                self.pool.index(page_key, page)
            self.host.offer(list(held.new_pages))
            self.states.index(key, state)
            self.host_states.offer([key])
            self._claims.pop(key, None)
            self._note(key)

    def _skip_snapshots(self, sequence: Sequence, positions: list[int]) -> None:
        for position in positions:
            if self._claims.get(key := sequence.snapshots_due.pop(position)) is sequence:
                del self._claims[key]

    def _note(self, key: bytes) -> None:
        self._positions.add(key)
        if len(self._positions) > 8 * (self.states.num_pages + self.host_states.pool.num_pages):
            self._positions = SnapshotPositions(chain(self.states.hashes, self.host_states.pool.hashes, self._claims))


def _key_of(sequence: Sequence, match: Match) -> bytes:
    return (match.kept and match.kept.snapshot_key) or snapshot_key(sequence, match.num_tokens)
