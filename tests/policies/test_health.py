"""What counts as ill health."""

import pytest

from pdray.policies.health import LONGEST_STEP, StallDetector, has_runnable_work, probe_may_generate


@pytest.mark.parametrize(
    ("turning", "in_step", "computing", "seconds", "stalled"),
    [
        (True, False, False, 1000, False),
        (False, False, False, 8, False),
        (False, False, False, 9, True),
        (False, False, True, 9, True),
        (False, True, False, 9, True),
        (False, True, True, int(LONGEST_STEP), False),
        (False, True, True, int(LONGEST_STEP) + 1, True),
    ],
)
def test_only_a_step_that_computes_excuses_a_loop_from_turning(turning, in_step, computing, seconds, stalled):
    detector = StallDetector(limit=8)
    verdicts = [
        detector.is_stalled(elapsed=1, turns=second * turning, in_step=in_step, work=second * computing)
        for second in range(seconds + 1)
    ]
    assert verdicts[-1] == stalled


def test_watcher_that_was_held_up_blames_nobody():
    detector = StallDetector(limit=8)
    detector.is_stalled(elapsed=0, turns=1, in_step=False, work=0)
    assert not detector.is_stalled(elapsed=60, turns=1, in_step=False, work=0)


@pytest.mark.parametrize(
    ("is_open", "admitted", "waits", "runnable"),
    [(True, 1, False, True), (False, 1, False, False), (True, 0, False, False), (True, 1, True, False)],
)
def test_work_is_runnable_unless_it_is_paused_or_waits_for_a_peer(is_open, admitted, waits, runnable):
    assert has_runnable_work(gate_is_open=is_open, num_admitted=admitted, waits_for_peer=waits) == runnable


@pytest.mark.parametrize(("is_open", "load", "generates"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_probe_generates_only_on_an_idle_open_cluster(is_open, load, generates):
    assert probe_may_generate(gate_is_open=is_open, load=load) == generates
