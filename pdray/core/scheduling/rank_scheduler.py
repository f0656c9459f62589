"""The sequences that share one KV pool: all of a node's, or under data-parallel attention one rank's."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from pdray.core.cache.kv_cache_manager import KVCacheManager, Match
from pdray.core.scheduling.request_queue import S
from pdray.core.scheduling.rows import add_row, route_read, score_run
from pdray.core.scheduling.sequence import Sequence, arrival_of
from pdray.policies.admission import Admission
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import StepPlan, StepResult, TokenScore
from pdray.protocol.requests import Version, extend_spans

_SAVES_BESIDE_DECODES = 32  # beyond the pages that they fill: a step lasts as long as its copies, and theirs is short


class Progress(NamedTuple, Generic[S]):
    """What a finished step did for one sequence."""

    sequence: S
    num_written: int
    version: Version
    restored: bool  # the KV came from the host tier
    sampled: tuple[int, float] | None  # the token, already appended, and its logprob
    score: TokenScore | None
    routes: bytes


@dataclass
class _Step(Generic[S]):
    version: Version
    plan: StepPlan = field(default_factory=StepPlan)
    rows: dict[S, tuple[int, int | None]] = field(default_factory=dict)  # its end, and its place in the result
    scored: list[S] = field(default_factory=list)  # one for each of the plan's score runs
    routed: list[S] = field(default_factory=list)  # one for each of its route reads
    held_pages: list[int] = field(default_factory=list)  # those that it copies, and those of sequences that left
    held_host_pages: list[int] = field(default_factory=list)


class RankScheduler(Generic[S]):
    """Knows no phases: a prompt, a chunk, a decode and a recompute are all tokens that lack KV."""

    def __init__(self, cache: KVCacheManager, max_sequences: int) -> None:
        self.cache = cache
        self.running: list[S] = []  # oldest first
        self._admission = Admission(max_sequences)
        self._free_slots = list(reversed(range(max_sequences)))
        self._steps: deque[_Step[S]] = deque()

    @property
    def num_admitted(self) -> int:
        return self._admission.max_sequences - len(self._free_slots)

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._steps)

    def has_room(self, sequence: S, match: Match) -> bool:
        return self._admission.has_room(
            pages_needed=self.cache.pages_needed(sequence, match),
            pages_available=self.cache.pool.num_available,
            num_admitted=self.num_admitted,
            num_growing=self.num_admitted if sequence.request else 0,
        )

    def admit(self, sequence: S, match: Match) -> None:
        sequence.slot = self._free_slots.pop()
        self.cache.attach(sequence, match)

    def run(self, sequence: S) -> None:
        insort(self.running, sequence, key=arrival_of)

    def release(self, sequence: S) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        pages = self.cache.detach(sequence)
        steps = [step for step in self._steps if step.rows.pop(sequence, None)]
        if steps:
            steps[-1].held_pages += pages
        else:
            self.cache.pool.release(pages)

    def grow(self, preempt: Callable[[S], None]) -> bool:
        """Finds a page for each sequence that has filled its last. The newest give way to the oldest."""
        pool = self.cache.pool
        for sequence in [s for s in self.running if not _has_pages(s) and s.num_to_compute]:
            while sequence.slot is not None and not pool.num_available and self.running[-1] is not sequence:
                if self._steps:
                    return False  # a victim's pages are not free until its steps end
                preempt(self.running[-1])
            if sequence.slot is not None and pool.num_available:
                sequence.pages += pool.allocate(1, after=sequence.pages[-1])
        return True

    def open_step(self, most_copies: int) -> dict[S, int]:
        """Plans the copies that spare computing, and returns the tokens that each sequence then still lacks."""
        self._steps.append(step := _Step[S](self.cache.version))
        wanted = {}
        for sequence in self.running:
            if sequence.restoring == "wanted" and len(step.plan.loads) < most_copies:
                self._plan_load(step, sequence)
            if sequence.restoring or not _has_pages(sequence):
                continue
            if sequence.num_to_compute > 1 and (sibling := self.cache.maker_of_tail(sequence)):
                if fork := self.cache.fork(sibling, sequence):
                    step.plan.forks.append(fork)
                    step.held_pages += fork
                elif sibling in wanted:
                    continue  # until it has computed that page
            if count := sequence.num_to_compute:
                wanted[sequence] = count
        if max(wanted.values(), default=0) == 1:
            most_copies = min(most_copies, _SAVES_BESIDE_DECODES + len(wanted) // PAGE_TOKENS)
        step.plan.saves = self.cache.host.plan_saves(most_copies)
        step.held_pages += [page for page, _ in step.plan.saves]
        step.held_host_pages += [page for _, page in step.plan.saves]
        return wanted

    def fill_step(self, counts: dict[S, int]) -> StepPlan:
        step, plan = self._steps[-1], self._steps[-1].plan
        for sequence in sorted(counts, key=lambda sequence: counts[sequence] > 1):
            if run := score_run(sequence, counts[sequence], len(plan.token_ids)):
                plan.score_runs.append(run)
                step.scored.append(sequence)
            samples = add_row(plan, sequence, counts[sequence])
            if samples and (read := route_read(sequence)):
                plan.route_reads.append(read)
                step.routed.append(sequence)
            extend_spans(sequence.spans, step.version, sequence.num_computed)
            step.rows[sequence] = sequence.num_computed, len(plan.sampled_rows) - 1 if samples else None
        return plan

    def drop_empty_step(self) -> None:
        self._steps.pop()

    def finish_step(self, result: StepResult) -> Iterator[Progress[S]]:
        step = self._steps.popleft()
        self.cache.pool.release(step.held_pages)
        self.cache.host.pool.release(step.held_host_pages)
        for sequence, scores in zip(step.scored, result.prompt_scores, strict=True):
            if sequence in step.rows:
                sequence.scores += scores
        routes = dict(zip(step.routed, result.routes, strict=True))
        for sequence, (num_written, place) in step.rows.items():
            sampled = score = None
            if place is not None:
                sampled = result.token_ids[place], result.logprobs[place]
                score = result.output_scores.get(place)
                sequence.tokens.append(sampled[0])
                sequence.num_pending -= 1
            restored, sequence.restoring = bool(sequence.restoring), None
            self.cache.publish(sequence, num_written)
            yield Progress(sequence, num_written, step.version, restored, sampled, score, routes.get(sequence, b""))

    def _plan_load(self, step: _Step[S], sequence: S) -> None:
        """The sequence computes nothing until the load has ended, so the two never touch one page."""
        first = sequence.num_indexed
        sources = self.cache.host.plan_load(sequence.page_hashes(first, sequence.num_cacheable // PAGE_TOKENS))
        sequence.restoring = "under way" if sources else None
        if sources:
            step.plan.loads += zip(sources, sequence.pages[first:], strict=False)
            step.held_host_pages += sources
            sequence.num_computed += len(sources) * PAGE_TOKENS
            extend_spans(sequence.spans, step.version, sequence.num_computed)
            step.rows[sequence] = sequence.num_computed, None


def _has_pages(sequence: Sequence) -> bool:
    return sequence.num_known <= len(sequence.pages) * PAGE_TOKENS
