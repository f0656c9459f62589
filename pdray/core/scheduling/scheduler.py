"""Decides where each sequence runs, and what goes into each step."""

from bisect import insort
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from pdray.core.cache.kv_cache_manager import KVCacheManager, Match
from pdray.core.scheduling.drafter import Drafter
from pdray.core.scheduling.rank_state import RankState
from pdray.core.scheduling.rank_step import Progress, RankStep
from pdray.core.scheduling.request_queue import S
from pdray.core.scheduling.sequence import arrival_of
from pdray.policies.admission import LookUpBudget
from pdray.policies.cadence import PrefillCadence
from pdray.policies.ordering import OLDEST_FIRST_EVERY, STARTED
from pdray.policies.routing import RankOffer, choose_rank
from pdray.protocol.events import Step, StepEnded
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.plan import RowKind

_CHUNKS_COPIED = 4  # in one step, each way: a copy is many times faster than computing the same pages
_SAVES_BESIDE_DECODES = 32  # beyond the pages that they fill: a step lasts as long as its copies, and theirs is short


class Place(NamedTuple):
    """Where a waiting sequence would run."""

    dp_rank: int
    match: Match
    has_room: bool


class Scheduler(Generic[S]):
    """One scheduler plans for every rank, so they step, hold prefill back and pause together, with no collective.

    It knows no phases: a prompt, a chunk and a recompute are all tokens that lack KV.
    """

    def __init__(
        self,
        caches: list[KVCacheManager],
        *,
        max_sequences: int,
        chunk_tokens: int,
        cadence: PrefillCadence,
        look_ups: LookUpBudget,
        pages_per_state: int = 1,
        drafter: Drafter | None = None,
    ) -> None:
        self.ranks = [RankState[S](cache, max_sequences) for cache in caches]
        self.look_ups, self.drafter = look_ups, drafter
        self.num_steps = self.num_cadence_holds = self.num_drafts = self.num_drafts_accepted = 0
        self.num_slots = max_sequences * len(caches)
        self._chunk_tokens, self._cadence = chunk_tokens, cadence
        self._most_copies = _CHUNKS_COPIED * pages_for(chunk_tokens)
        self._pages_per_state = pages_per_state  # what a state's copy costs
        self._num_released = self._num_admissions = self._num_prefill_steps = 0

    @property
    def running(self) -> list[S]:
        return [sequence for rank in self.ranks for sequence in rank.running]

    @property
    def num_steps_in_flight(self) -> int:
        return len(self.ranks[0].steps)

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - sum(rank.num_admitted for rank in self.ranks)

    def is_claimed(self, page_hash: bytes) -> bool:
        return any(rank.cache.is_claimed(page_hash) for rank in self.ranks)

    def find_place(self, sequence: S) -> Place | None:
        """None if it found no room before and none has been made since, or if this turn has looked up enough."""
        caches = [rank.cache for rank in self.ranks]
        vacancies = self._num_released + sum(cache.pool.num_vacated + cache.states.num_vacated for cache in caches)
        if sequence.lacked_room_at == vacancies or not self.look_ups.spend(sequence.num_tokens * len(self.ranks)):
            return None
        places, offers = [], []
        for index, rank in enumerate(self.ranks):
            match = rank.cache.look_up(sequence)
            places.append(Place(index, match, rank.has_room(sequence, match)))
            offers.append(RankOffer(rank.num_admitted, match.known, places[-1].has_room))
        request = sequence.request
        place = places[choose_rank(offers, decodes=bool(request), hint=request.rank_hint if request else None)]
        if not (place.has_room or place.match.wait_for):
            sequence.lacked_room_at = vacancies
        return place

    def admit(self, sequence: S, place: Place, *, is_remote: bool = False) -> None:
        self._num_admissions += 1
        sequence.dp_rank, sequence.standing = place.dp_rank, STARTED
        sequence.admission = sequence.admission or self._num_admissions
        self.ranks[place.dp_rank].admit(sequence, place.match, is_remote=is_remote)

    def run(self, sequence: S) -> None:
        insort(self.ranks[sequence.dp_rank].running, sequence, key=arrival_of)

    def stop(self, sequence: S) -> None:
        self.ranks[sequence.dp_rank].running.remove(sequence)

    def release(self, sequence: S) -> None:
        """Takes back the slot, pages and state of a sequence that is not running."""
        if sequence.slot is not None:
            self.ranks[sequence.dp_rank].release(sequence)
            self._num_released += 1

    def plan_step(self, preempt: Callable[[S], None] | None = None) -> Step | None:
        """Only sequences that sample ever grow, so only their owner needs `preempt`."""
        if any(rank.steps and rank.steps[-1].has_drafts for rank in self.ranks):
            return None  # until it ends, nobody knows where its samples stand
        if preempt and not all(self._grow(rank, preempt) for rank in self.ranks):
            return None

        steps = [RankStep[S](rank.cache) for rank in self.ranks]
        wanted = [self._copy_and_collect(rank, step) for rank, step in zip(self.ranks, steps, strict=True)]

        has_decodes, has_prefills = any(decodes for decodes, _ in wanted), any(prefills for _, prefills in wanted)
        prefilling = has_prefills and self._cadence.allows_prefill(has_decodes=has_decodes)
        self._num_prefill_steps += prefilling
        drafts = {}
        if self.drafter and has_decodes and not prefilling:
            drafts = self.drafter.draft([sequence for decodes, _ in wanted for sequence in decodes])
        unfinished = False
        for step, (decodes, prefills) in zip(steps, wanted, strict=True):
            for sequence in decodes:
                step.add_row(sequence, RowKind.DECODE, 1)
                if sequence in drafts:
                    step.add_drafts(sequence, drafts[sequence])
            if prefilling:
                unfinished |= self._add_chunks(step, prefills)
        if all(step.is_empty for step in steps):
            return None

        if has_decodes or has_prefills:
            self.num_cadence_holds += has_prefills and not prefilling
            self._cadence.after_step(prefilled=prefilling, prompt_unfinished=unfinished)
        most_tokens = max(len(step.plan.token_ids) for step in steps)
        for rank, step in zip(self.ranks, steps, strict=True):
            step.plan.most_tokens = most_tokens
            rank.steps.append(step)
        self.num_steps += 1
        return Step([step.plan for step in steps])

    def finish_step(self, ended: StepEnded) -> Iterator[Progress[S]]:
        if self.drafter:
            self.drafter.note_step([rank.steps[0].plan for rank in self.ranks], ended.seconds)
        for rank, result in zip(self.ranks, ended.results, strict=True):
            step = rank.steps.popleft()
            yield from step.finish(result)
            self.num_drafts += step.num_drafts
            self.num_drafts_accepted += step.num_drafts_accepted

    def _grow(self, rank: RankState[S], preempt: Callable[[S], None]) -> bool:
        """Finds a page for each sequence that has filled its last. The least urgent, then the newest, gives way."""
        pool = rank.cache.pool
        for sequence in [s for s in rank.running if not s.has_pages and s.num_to_compute]:
            while sequence.slot is not None and not pool.num_available:
                if (victim := max(rank.running, key=lambda each: (each.priority, each.admission))) is sequence:
                    break
                if rank.steps:
                    return False  # a victim's pages are not free until its steps end
                preempt(victim)
            if sequence.slot is not None and pool.num_available:
                sequence.pages += pool.allocate(1, after=sequence.pages[-1])
        return True

    def _copy_and_collect(self, rank: RankState[S], step: RankStep[S]) -> tuple[list[S], list[S]]:
        """Plans the copies that spare computing. Returns those that can then decode, and those that must prefill."""
        decodes: list[S] = []
        prefills: list[S] = []
        for sequence in rank.running:
            if sequence.restoring == "wanted" and self._may_load(step):
                step.add_load(sequence)
            if sequence.restoring or not (sequence.has_pages and (sequence.num_to_compute or sequence.lacks_mask)):
                continue
            if sequence.num_computed in sequence.snapshots_due:
                step.add_snapshot(sequence)
            if not sequence.is_decoding and (sibling := rank.cache.maker_of_tail(sequence)):
                if sibling.num_computed >= sequence.num_reusable:
                    step.add_fork(sibling, sequence)
                elif sibling in prefills:
                    continue  # until it has computed that page
            if not sequence.is_decoding:
                prefills.append(sequence)
            elif not sequence.lacks_mask:
                decodes.append(sequence)
        few_saves = min(self._most_copies, _SAVES_BESIDE_DECODES + len(decodes) // PAGE_TOKENS)
        most_saves = few_saves if decodes and not prefills else self._most_copies
        step.add_saves(most_saves, max(1, most_saves // self._pages_per_state))
        return decodes, prefills

    def _may_load(self, step: RankStep[S]) -> bool:
        return len(step.plan.loads) + len(step.plan.state_loads) * self._pages_per_state < self._most_copies

    def _add_chunks(self, step: RankStep[S], prefills: list[S]) -> bool:
        """Adds as much of the foremost prompts as fits in a chunk. Returns whether that leaves one unfinished."""
        if self._num_prefill_steps % OLDEST_FIRST_EVERY:
            prefills.sort(key=lambda sequence: sequence.priority)
        budget = self._chunk_tokens
        for sequence in prefills:
            count = min(sequence.num_to_next_snapshot, budget)
            step.add_row(sequence, RowKind.PREFILL, count)
            if not (budget := budget - count):
                return sequence.num_computed < sequence.num_tokens
        return False
