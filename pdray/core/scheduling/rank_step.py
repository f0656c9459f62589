"""One rank's part of one step: it writes down what the scheduler decided, and later applies the result."""

from collections.abc import Iterator
from typing import Generic, NamedTuple

from pdray.core.cache.holdings import Copies, Holdings
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.scheduling.request_queue import S
from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import (
    PENDING_TOKEN,
    PageGrant,
    RouteRead,
    RowKind,
    ScoreRun,
    SlotSetup,
    StepPlan,
    StepResult,
)
from pdray.protocol.requests import Request, Version, extend_spans


class Progress(NamedTuple, Generic[S]):
    """What a finished step did for one sequence. One that kept drafts has one of these for each token."""

    sequence: S
    num_written: int
    version: Version
    restored: bool  # the KV came from the host tier
    sampled: tuple[int, float] | None = None  # the token, already appended, and its logprob
    score: bytes = b""
    routes: bytes = b""
    has_more: bool = False  # the step made its next token too


class RankStep(Generic[S]):
    def __init__(self, cache: KVCacheManager) -> None:
        self.plan = StepPlan()
        self.num_drafts = self.num_drafts_accepted = 0  # once it has finished
        self._cache, self._version = cache, cache.version
        self._rows: dict[S, tuple[int, int | None]] = {}  # its end, and its place in the result
        self._drafts: dict[S, list[int]] = {}  # their entries follow that place
        self._scored: list[S] = []  # one for each of the plan's score runs
        self._routed: dict[int, int] = {}  # the route read that goes with an entry of the result
        self._held: list[Holdings] = []  # what it copies, and what belonged to sequences that left

    @property
    def is_empty(self) -> bool:
        return not (self.plan.slots or self.plan.forks or self.plan.state_forks or self.plan.uses_host_tier)

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def add_load(self, sequence: S) -> None:
        """The sequence computes nothing until the load has ended, so the two never touch one page."""
        if copies := sequence.restore:
            # Copies within the pool precede the rows, so only one that has no row to follow must hear of their end.
            is_awaited = copies.uses_host_tier or not sequence.num_to_compute
            sequence.restore, sequence.restoring = None, "under way" if is_awaited else None
            self._add_copies(sequence, copies)
            return
        first = sequence.num_indexed
        sources = self._cache.host.plan_load(sequence.page_hashes(first, sequence.num_cacheable // PAGE_TOKENS))
        sequence.restoring = "under way" if sources else None
        if sources:
            self.plan.loads += zip(sources, sequence.pages[first:], strict=False)
            self.hold(Holdings(host_pages=sources))
            self._advance(sequence, len(sources) * PAGE_TOKENS, place=None)

    def add_fork(self, source: Sequence, sequence: S) -> None:
        self.plan.forks.append(fork := self._cache.fork(source, sequence))
        self.hold(Holdings(list(fork)))

    def add_snapshot(self, sequence: S) -> None:
        if copies := self._cache.take_snapshot(sequence):
            self._add_copies(sequence, copies)

    def add_saves(self, most_pages: int, most_states: int) -> None:
        if saves := self._cache.host.plan_saves(most_pages):
            self.plan.saves = saves
            self.hold(Holdings(pages=[page for page, _ in saves], host_pages=[page for _, page in saves]))
        if saves := self._cache.host_states.plan_saves(most_states):
            self.plan.state_saves = saves
            self.hold(Holdings(states=[state for state, _ in saves], host_states=[state for _, state in saves]))

    def add_row(self, sequence: S, kind: RowKind, count: int) -> None:
        start, request = sequence.num_computed, sequence.request
        if sequence.scoring:
            self._add_score_run(sequence, sequence.scoring, count)
        self._write_row(sequence, kind, sequence.tokens(start, start + count) or [PENDING_TOKEN])
        if request is None or start + count < sequence.num_known:
            self._advance(sequence, count, place=None)
        else:
            self._advance(sequence, count, place=len(self.plan.sampled_rows))
            self._add_sampling(sequence, request)

    def add_drafts(self, sequence: S, tokens: list[int]) -> None:
        """Follows the sequence's decode row. Drafts take a page that is to be had, and never another sample's."""
        assert sequence.request is not None
        pool = self._cache.pool
        for token in tokens:
            if not sequence.has_pages:
                if not pool.num_available:
                    break
                sequence.pages += pool.allocate(1, after=sequence.pages[-1])
            self._write_row(sequence, RowKind.DRAFT, [token])
            self._drafts.setdefault(sequence, []).append(token)
            sequence.num_computed += 1
            self._add_sampling(sequence, sequence.request)

    def hold(self, held: Holdings) -> None:
        """Takes these references over until the step has ended."""
        self._held.append(held)

    def forget(self, sequence: S) -> bool:
        """Returns whether the step touches the sequence's pages or state."""
        return self._rows.pop(sequence, None) is not None

    def finish(self, result: StepResult) -> Iterator[Progress[S]]:
        for held in self._held:
            self._cache.give_back(held)
        for sequence, scores in zip(self._scored, result.prompt_scores, strict=True):
            if sequence in self._rows:
                sequence.scores += scores
        for sequence, (num_written, place) in self._rows.items():
            restored, sequence.restoring = bool(sequence.restoring), None
            if place is None:
                self._cache.publish(sequence, num_written)
                yield Progress(sequence, num_written, self._version, restored)
                continue
            last = place + (self._verify(sequence, result, place) if sequence in self._drafts else 0)
            for entry in range(place, last + 1):
                sequence.output.append(result.token_ids[entry])
                sequence.num_pending -= 1
                self._cache.publish(sequence, end := num_written + entry - place)
                sampled, score = (result.token_ids[entry], result.logprobs[entry]), result.output_scores.get(entry, b"")
                routes = result.routes[self._routed[entry]] if entry in self._routed else b""
                yield Progress(sequence, end, self._version, restored, sampled, score, routes, entry < last)
                if sequence.slot is None:  # that token ended it
                    break

    def _verify(self, sequence: S, result: StepResult, place: int) -> int:
        """Returns how many of its drafts were drawn. The KV of the rest lies beyond its end, and is written over."""
        drafts = self._drafts[sequence]
        kept = next((n for n, draft in enumerate(drafts) if draft != result.token_ids[place + n]), len(drafts))
        sequence.num_computed -= len(drafts) - kept
        sequence.num_pending -= len(drafts) - kept
        extend_spans(sequence.spans, self._version, sequence.num_computed)
        self.num_drafts += len(drafts)
        self.num_drafts_accepted += kept
        return kept

    def _write_row(self, sequence: S, kind: RowKind, token_ids: list[int]) -> None:
        plan, slot = self.plan, sequence.slot
        assert slot is not None
        if sequence.num_granted < len(sequence.pages):
            plan.grants.append(PageGrant(slot, sequence.num_granted, sequence.pages[sequence.num_granted :]))
            sequence.num_granted = len(sequence.pages)
        plan.kinds.append(kind)
        plan.slots.append(slot)
        if sequence.state is not None:
            plan.states.append(sequence.state)
        plan.starts.append(sequence.num_computed)
        plan.counts.append(len(token_ids))
        plan.token_ids += token_ids

    def _add_copies(self, sequence: S, copies: Copies) -> None:
        self.plan.forks += copies.forks
        self.plan.loads += copies.loads
        self.plan.state_forks += copies.state_forks
        self.plan.state_loads += copies.state_loads
        self.hold(copies.held)
        self._rows[sequence] = sequence.num_computed, None

    def _advance(self, sequence: S, count: int, *, place: int | None) -> None:
        sequence.num_computed += count
        extend_spans(sequence.spans, self._version, sequence.num_computed)
        self._rows[sequence] = sequence.num_computed, place

    def _add_score_run(self, sequence: S, scoring: ScoreRun, count: int) -> None:
        """The part of the prompt's scoring that falls in the row that is about to be added."""
        start = sequence.num_computed - scoring.offset
        if targets := scoring.targets[max(0, start) : max(0, start + count)]:
            offset = len(self.plan.token_ids) + max(0, -start)
            self.plan.score_runs.append(ScoreRun(offset, targets, scoring.logprob_spec))
            self._scored.append(sequence)

    def _add_sampling(self, sequence: S, request: Request) -> None:
        plan, slot, end = self.plan, self.plan.slots[-1], sequence.num_computed
        if not sequence.has_sampler:
            history = sequence.tokens(0, end) if request.sampling.has_penalties else []
            plan.setups.append(SlotSetup(slot, request.sampling, request.sample_index, len(request.prompt), history))
            sequence.has_sampler = True
        if sequence.matcher is not None:
            plan.matchers[len(plan.sampled_rows)] = sequence.matcher
        plan.sampled_rows.append(len(plan.slots) - 1)
        sequence.num_pending += 1
        if request.routes_from is not None:
            # Each position is read once, so a recompute never alters what has been reported.
            start = request.routes_from if end == len(request.prompt) else max(request.routes_from, end - 1)
            if start < end:
                self._routed[len(plan.sampled_rows) - 1] = len(plan.route_reads)
                plan.route_reads.append(RouteRead(slot, start, end))
