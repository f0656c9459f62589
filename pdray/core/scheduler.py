"""Turns running sequences into steps."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from pdray.core.kv_cache import KVCache, Match
from pdray.core.line import S
from pdray.core.sequence import Sequence, arrival_of
from pdray.policies.admission import Admission
from pdray.policies.cadence import PrefillCadence
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, ScoreRun, SlotSetup, StepPlan, StepResult, TokenScore
from pdray.protocol.requests import Version, extend_spans


class Progress(NamedTuple, Generic[S]):
    """What a finished step did for one sequence."""

    sequence: S
    num_written: int
    version: Version
    sampled: tuple[int, float] | None  # the token, already appended, and its logprob
    score: TokenScore | None


@dataclass
class _Step(Generic[S]):
    version: Version
    rows: dict[S, tuple[int, int | None]] = field(default_factory=dict)  # its end, and its place in the result
    scored: list[S] = field(default_factory=list)  # one for each of the plan's score runs
    orphaned_pages: list[int] = field(default_factory=list)  # of sequences that left while this step ran


class Scheduler(Generic[S]):
    """Knows no phases: a prompt, a chunk, a decode and a recompute are all tokens that lack KV."""

    def __init__(self, cache: KVCache, *, max_sequences: int, chunk_tokens: int, cadence: PrefillCadence) -> None:
        self.cache = cache
        self.running: list[S] = []  # oldest first
        self.num_steps = self.num_cadence_holds = 0
        self._admission = Admission(max_sequences)
        self._chunk_tokens, self._cadence = chunk_tokens, cadence
        self._free_slots = list(reversed(range(max_sequences)))
        self._steps: deque[_Step[S]] = deque()

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._steps)

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    def has_room(self, sequence: S, match: Match) -> bool:
        num_admitted = self._admission.max_sequences - len(self._free_slots)
        return self._admission.has_room(
            pages_needed=self.cache.pages_needed(sequence, match),
            pages_available=self.cache.pool.num_available,
            num_admitted=num_admitted,
            num_growing=num_admitted if sequence.request else 0,
        )

    def admit(self, sequence: S, match: Match) -> None:
        sequence.slot = self._free_slots.pop()
        self.cache.attach(sequence, match)

    def run(self, sequence: S) -> None:
        insort(self.running, sequence, key=arrival_of)

    def stop(self, sequence: S) -> None:
        self.running.remove(sequence)

    def release(self, sequence: S) -> None:
        """Takes back the slot and pages of a sequence that is not running."""
        if sequence.slot is None:
            return
        self._free_slots.append(sequence.slot)
        pages = self.cache.detach(sequence)
        steps = [step for step in self._steps if step.rows.pop(sequence, None)]
        if steps:
            steps[-1].orphaned_pages += pages
        else:
            self.cache.pool.release(pages)

    def plan_step(self, preempt: Callable[[S], None]) -> StepPlan | None:
        """Every decode, then as much of the oldest prompts as fits in one chunk."""
        if not self._grow(preempt):
            return None
        wanted = {sequence: sequence.num_to_compute for sequence in self.running if _has_pages(sequence)}
        counts = {sequence: 1 for sequence, count in wanted.items() if count == 1}
        budget = self._chunk_tokens if self._cadence.allows_prefill(has_decodes=bool(counts)) else 0
        chunks: dict[S, int] = {}
        for sequence, count in wanted.items():
            if count > 1 and budget:
                chunks[sequence] = min(count, budget)
                budget -= chunks[sequence]
        if not (counts := counts | chunks):
            return None
        self.num_cadence_holds += not chunks and max(wanted.values()) > 1
        unfinished = any(count < wanted[sequence] for sequence, count in chunks.items())
        self._cadence.after_step(prefilled=bool(chunks), prompt_unfinished=unfinished)

        plan, step = StepPlan(), _Step[S](self.cache.version)
        for sequence in sorted(counts, key=lambda sequence: counts[sequence] > 1):
            if run := _score_run(sequence, counts[sequence], len(plan.token_ids)):
                plan.score_runs.append(run)
                step.scored.append(sequence)
            samples = _add_row(plan, sequence, counts[sequence])
            extend_spans(sequence.spans, step.version, sequence.num_computed)
            step.rows[sequence] = sequence.num_computed, len(plan.sampled_rows) - 1 if samples else None
        self._steps.append(step)
        self.num_steps += 1
        return plan

    def finish_step(self, result: StepResult) -> Iterator[Progress[S]]:
        step = self._steps.popleft()
        self.cache.pool.release(step.orphaned_pages)
        for sequence, scores in zip(step.scored, result.prompt_scores, strict=True):
            if sequence in step.rows:
                sequence.scores += scores
        for sequence, (num_written, place) in step.rows.items():
            sampled = score = None
            if place is not None:
                sampled = result.token_ids[place], result.logprobs[place]
                score = result.output_scores.get(place)
                sequence.tokens.append(sampled[0])
                sequence.num_pending -= 1
            self.cache.publish(sequence, num_written)
            yield Progress(sequence, num_written, step.version, sampled, score)

    def _grow(self, preempt: Callable[[S], None]) -> bool:
        """Finds a page for each sequence that has filled its last. The newest give way to the oldest."""
        pool = self.cache.pool
        for sequence in [s for s in self.running if not _has_pages(s) and s.num_to_compute]:
            while sequence.slot is not None and not pool.num_available and self.running[-1] is not sequence:
                if self._steps:
                    return False  # a victim's pages are not free until its steps end
                preempt(self.running[-1])
            if sequence.slot is not None and pool.num_available:
                sequence.pages += pool.allocate(1)
        return True


def _has_pages(sequence: Sequence) -> bool:
    return sequence.num_known <= len(sequence.pages) * PAGE_TOKENS


def _score_run(sequence: Sequence, count: int, offset: int) -> ScoreRun | None:
    """The part of the prompt's scoring that falls in the sequence's next row, which starts at `offset`."""
    if (scoring := sequence.scoring) is None:
        return None
    start = sequence.num_computed - scoring.offset
    targets = scoring.targets[max(0, start) : max(0, start + count)]
    return ScoreRun(offset + max(0, -start), targets, scoring.ranking) if targets else None


def _add_row(plan: StepPlan, sequence: Sequence, count: int) -> bool:
    """Returns whether the row samples."""
    slot, start, request = sequence.slot, sequence.num_computed, sequence.request
    assert slot is not None
    if sequence.num_granted < len(sequence.pages):
        plan.grants.append(PageGrant(slot, sequence.num_granted, sequence.pages[sequence.num_granted :]))
        sequence.num_granted = len(sequence.pages)
    plan.slots.append(slot)
    plan.starts.append(start)
    plan.counts.append(count)
    plan.token_ids += sequence.tokens[start : start + count] or [PENDING_TOKEN]
    sequence.num_computed += count
    if request is None or sequence.num_computed < sequence.num_known:
        return False
    if not sequence.has_sampler:
        history = list(sequence.tokens) if request.sampling.has_penalties else []
        plan.setups.append(SlotSetup(slot, request.sampling, request.sample_index, len(request.prompt), history))
        sequence.has_sampler = True
    plan.sampled_rows.append(len(plan.slots) - 1)
    sequence.num_pending += 1
    return True
