"""Gives each sequence a lane, and makes one step of all the lanes' work."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from pdray.core.cache.kv_cache_manager import KVCacheManager, Match
from pdray.core.scheduling.rank_scheduler import Progress, RankScheduler
from pdray.core.scheduling.request_queue import S
from pdray.policies.cadence import PrefillCadence
from pdray.policies.routing import LaneOffer, choose_lane
from pdray.protocol.events import Step, StepEnded
from pdray.protocol.geometry import PAGE_TOKENS, pages_for

_CHUNKS_COPIED = 4  # in one step, each way: a copy is many times faster than computing the same pages


class Place(NamedTuple):
    """Where a waiting sequence would run."""

    lane: int
    match: Match
    has_room: bool


class Scheduler(Generic[S]):
    """One scheduler plans for every rank, so they step, hold prefill back and pause together, with no collective."""

    def __init__(
        self, caches: list[KVCacheManager], *, max_sequences: int, chunk_tokens: int, cadence: PrefillCadence
    ) -> None:
        self.lanes = [RankScheduler[S](cache, max_sequences) for cache in caches]
        self.num_steps = self.num_cadence_holds = 0
        self.num_slots = max_sequences * len(caches)
        self._chunk_tokens, self._cadence = chunk_tokens, cadence
        self._num_released = 0

    @property
    def running(self) -> list[S]:
        return [sequence for lane in self.lanes for sequence in lane.running]

    @property
    def num_steps_in_flight(self) -> int:
        return self.lanes[0].num_steps_in_flight

    @property
    def num_free_slots(self) -> int:
        return self.num_slots - sum(lane.num_admitted for lane in self.lanes)

    def is_claimed(self, page_hash: bytes) -> bool:
        return any(lane.cache.is_claimed(page_hash) for lane in self.lanes)

    def find_place(self, sequence: S) -> Place | None:
        """None if it found no room before and none has been made since, which spares a walk of its prefix."""
        vacancies = self._num_released + sum(lane.cache.pool.num_vacated for lane in self.lanes)
        if sequence.lacked_room_at == vacancies:
            return None
        places, offers = [], []
        for index, lane in enumerate(self.lanes):
            match = lane.cache.look_up(sequence)
            places.append(Place(index, match, lane.has_room(sequence, match)))
            known = (len(match.pages) + match.num_coming) / max(1, sequence.num_cacheable // PAGE_TOKENS)
            offers.append(LaneOffer(lane.num_admitted, known, places[-1].has_room))
        request = sequence.request
        place = places[choose_lane(offers, decodes=bool(request), hint=request.rank_hint if request else None)]
        if not (place.has_room or place.match.wait_for):
            sequence.lacked_room_at = vacancies
        return place

    def admit(self, sequence: S, place: Place) -> None:
        sequence.lane = place.lane
        self.lanes[place.lane].admit(sequence, place.match)

    def run(self, sequence: S) -> None:
        self.lanes[sequence.lane].run(sequence)

    def stop(self, sequence: S) -> None:
        self.lanes[sequence.lane].running.remove(sequence)

    def release(self, sequence: S) -> None:
        """Takes back the slot and pages of a sequence that is not running."""
        if sequence.slot is not None:
            self.lanes[sequence.lane].release(sequence)
            self._num_released += 1

    def plan_step(self, preempt: Callable[[S], None] | None = None) -> Step | None:
        if preempt and not all(lane.grow(preempt) for lane in self.lanes):
            return None
        wanted = [lane.open_step(_CHUNKS_COPIED * pages_for(self._chunk_tokens)) for lane in self.lanes]
        everywhere = [count for counts in wanted for count in counts.values()]
        budget = self._chunk_tokens if self._cadence.allows_prefill(has_decodes=1 in everywhere) else 0
        given = [_fit(counts, budget) for counts in wanted]
        plans = [lane.fill_step(counts) for lane, counts in zip(self.lanes, given, strict=True)]
        if not any(plan.slots or plan.forks or plan.saves or plan.loads for plan in plans):
            for lane in self.lanes:
                lane.drop_empty_step()
            return None

        has_prompts = max(everywhere, default=0) > 1
        prefilled = has_prompts and budget > 0
        if everywhere:
            self.num_cadence_holds += has_prompts and not prefilled
            unfinished = any(count < wanted[s.lane][s] for counts in given for s, count in counts.items())
            self._cadence.after_step(prefilled=prefilled, prompt_unfinished=unfinished)
        for plan in plans:
            plan.most_tokens, plan.any_prefill = max(len(plan.token_ids) for plan in plans), prefilled
        self.num_steps += 1
        return Step(plans)

    def finish_step(self, ended: StepEnded) -> Iterator[Progress[S]]:
        for lane, result in zip(self.lanes, ended.results, strict=True):
            yield from lane.finish_step(result)


def _fit(wanted: dict[S, int], budget: int) -> dict[S, int]:
    """Every decode, then as much of the oldest prompts as fits in the budget."""
    counts = {sequence: 1 for sequence, count in wanted.items() if count == 1}
    for sequence, count in wanted.items():
        if count > 1 and budget:
            counts[sequence] = min(count, budget)
            budget -= counts[sequence]
    return counts
