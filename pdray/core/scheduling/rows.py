"""Writes one sequence's part of a step's plan."""

from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RouteRead, ScoreRun, SlotSetup, StepPlan


def score_run(sequence: Sequence, count: int, offset: int) -> ScoreRun | None:
    """The part of the prompt's scoring that falls in the sequence's next row, which starts at `offset`."""
    if (scoring := sequence.scoring) is None:
        return None
    start = sequence.num_computed - scoring.offset
    targets = scoring.targets[max(0, start) : max(0, start + count)]
    return ScoreRun(offset + max(0, -start), targets, scoring.logprob_spec) if targets else None


def add_row(plan: StepPlan, sequence: Sequence, count: int) -> bool:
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


def route_read(sequence: Sequence) -> RouteRead | None:
    """For a row that samples. Each position is read once, so a recompute never alters what has been reported."""
    request, end = sequence.request, sequence.num_computed
    assert request is not None and sequence.slot is not None
    if request.routes_from is None:
        return None
    start = request.routes_from if end == len(request.prompt) else max(request.routes_from, end - 1)
    return RouteRead(sequence.slot, start, end) if start < end else None
