"""Calls before their samples are submitted."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from pdray import SamplingParams
from pdray.client.aborts import AbortLog
from pdray.client.intake import Intake, is_heavy

HEAVY = "x" * (1 << 20)


@pytest.mark.parametrize(
    "heavy",
    [
        HEAVY,
        [[5]] * 16_384,
        [[5] * 4096] * 256,
        np.zeros((256, 4096)),
        {"stop_token_ids": [7] * 1_000_000},
        [SamplingParams(logit_bias=dict.fromkeys(range(10_000), 1))],
        [{"role": "user", "content": [{"type": "text", "text": HEAVY}]}],
    ],
    ids=type,
)
def test_weight_is_seen_wherever_it_lies(heavy):
    ordinary = ["x" * 100_000, [[5] * 4096] * 64, SamplingParams(n=8, stop=["a", "b"]), None, np.int64(3)]
    assert not is_heavy(*ordinary)
    assert is_heavy(heavy, *ordinary)


def test_heavy_work_holds_up_no_ordinary_work_and_is_dropped_when_its_caller_leaves():
    intake, release, begun = Intake(), threading.Event(), []

    async def main():
        heavy = [asyncio.create_task(intake.run(lambda: begun.append(1) or release.wait(30), HEAVY)) for _ in range(40)]
        await asyncio.sleep(0)
        assert await intake.run(lambda: "done", "short") == "done"
        for call in heavy[1:]:
            call.cancel()
        await asyncio.wait(heavy[1:])
        release.set()
        await intake.catch_up()
        assert heavy[0].result()

    asyncio.run(main())
    intake.close()
    assert begun == [1]


class Sample:
    def __init__(self, rid):
        self.request = SimpleNamespace(rid=rid)


def test_an_abort_reaches_only_calls_that_began_before_it_and_is_then_forgotten():
    log, calls = AbortLog(), [[Sample("x"), Sample("y")] for _ in range(3)]
    log.track(calls[0], log.latest)
    log.add(None, "all")
    first = weakref.ref(log.latest)
    log.track(calls[1], log.latest)
    log.add("y", "one")
    log.track(calls[2], log.latest)

    missed = [[(sample.request.rid, why) for sample, why in log.missed_by(call)] for call in calls]
    assert missed == [[("x", "all"), ("y", "one")], [("y", "one")], []]
    assert first() is None
