"""What goes into each step."""

import pytest

from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.scheduling.prompt import Prompt
from pdray.core.scheduling.scheduler import Scheduler
from pdray.core.scheduling.sequence import Sequence
from pdray.policies.admission import LookUpBudget
from pdray.policies.cadence import PrefillCadence
from pdray.protocol.events import StepEnded
from pdray.protocol.plan import PENDING_TOKEN, RowKind, Sampling, StepResult
from pdray.protocol.requests import Request

CHUNK = 32


def make_scheduler(interval=0, chunked_only=False):
    return Scheduler(
        [KVCacheManager(32)],
        max_sequences=4,
        chunk_tokens=CHUNK,
        cadence=PrefillCadence(interval, chunked_only),
        look_ups=LookUpBudget(1 << 20),
    )


def start(scheduler, prompt_tokens):
    arrival = len(scheduler.running)
    request = Request([arrival] * prompt_tokens, Sampling(), max_new_tokens=99)
    sequence = Sequence(arrival=arrival, prompt=Prompt(request.prompt), request=request)
    scheduler.admit(sequence, scheduler.find_place(sequence))
    scheduler.run(sequence)
    return sequence


def plan(scheduler):
    return scheduler.plan_step(preempt=pytest.fail).plans[0]


def finish(scheduler, step):
    count = len(step.sampled_rows)
    return list(scheduler.finish_step(StepEnded([StepResult([7] * count, [0.0] * count)])))


@pytest.mark.parametrize(
    ("interval", "chunked_only", "expected"),
    [(2, False, "c d d F d d S d d"), (2, True, "c d d F S d"), (0, False, "c F S d")],
)
def test_cadence_spaces_out_prefill(interval, chunked_only, expected):
    scheduler = make_scheduler(interval, chunked_only)
    stream = start(scheduler, 1)
    finish(scheduler, plan(scheduler))
    long, short = start(scheduler, 2 * CHUNK), start(scheduler, 8)
    letters = {(long.slot, 0): "c", (long.slot, CHUNK): "F", (short.slot, 0): "S"}

    steps = []
    for _ in expected.split():
        finish(scheduler, step := plan(scheduler))
        assert stream.slot in step.slots
        steps.append("".join(letters.get(row, "") for row in zip(step.slots, step.starts, strict=True)) or "d")
    assert " ".join(steps) == expected


def test_node_with_nothing_to_decode_never_holds():
    scheduler = make_scheduler(interval=2)
    start(scheduler, 3 * CHUNK)
    for _ in range(3):
        finish(scheduler, step := plan(scheduler))
        assert step.counts == [CHUNK]


def test_chunk_of_one_token_is_a_prefill_and_follows_the_decodes():
    scheduler = make_scheduler()
    stream = start(scheduler, 1)
    finish(scheduler, plan(scheduler))
    whole, cut = start(scheduler, CHUNK - 1), start(scheduler, 8)
    step = plan(scheduler)
    assert list(zip(step.slots, step.kinds, step.counts, strict=True)) == [
        (stream.slot, RowKind.DECODE, 1),
        (whole.slot, RowKind.PREFILL, CHUNK - 1),
        (cut.slot, RowKind.PREFILL, 1),
    ]
    assert step.num_decodes == 1


def test_next_step_is_planned_before_its_input_token_is_known():
    scheduler = make_scheduler()
    start(scheduler, 4)
    plan(scheduler)
    assert plan(scheduler).token_ids == [PENDING_TOKEN]


def test_pages_of_a_sequence_that_leaves_stay_held_until_its_steps_end():
    scheduler = make_scheduler()
    sequence = start(scheduler, 4)
    steps = [plan(scheduler), plan(scheduler)]
    scheduler.stop(sequence)
    scheduler.release(sequence)
    for step in steps:
        assert scheduler.ranks[0].cache.pool.num_in_use == 1
        assert finish(scheduler, step) == []
    assert scheduler.ranks[0].cache.pool.num_in_use == 0
