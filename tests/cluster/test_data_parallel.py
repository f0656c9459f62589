"""Nodes whose ranks each have their own requests, over real gloo and UCX."""

import numpy as np
import pytest

import pdray
from tests.engines import fresh_prompt, params
from tests.faults import inside, rank_pids
from tests.ranks import assert_exact_through_updates, assert_outlives_a_rank, faults, launch_family
from tests.soak import soak

CADENCE = {"prefill_decode_interval": 3, "interval_chunked_only": True}


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.long)])
def served(request, shared_ray, tmp_path_factory):
    settings = {"dp_attention": request.param, "overlap": True, "node_timeout": 2 * request.param, **CADENCE}
    with launch_family(tmp_path_factory.mktemp("dp"), "qwen3_moe", **settings) as launched:
        yield launched


def test_results_match_transformers_under_uneven_load(served):
    assert_exact_through_updates(*served)


def test_a_prompt_must_fit_one_ranks_pool(served):
    with pytest.raises(pdray.InvalidRequestError, match="KV pool holds 640"):
        served[0].generate(fresh_prompt(700), params(1))


def test_ranks_with_different_work_keep_the_fixed_cadence(served):
    def record(actor):
        ranks, actor.steps = actor._driver.ranks, []
        launch = ranks.launch
        ranks.launch = lambda step, *rest: actor.steps.append(step) or launch(step, *rest)

    engine, _ = served
    inside(engine, "decode-0", record)
    stream = engine.stream(fresh_prompt(4), params(600), routed_dp_rank=0)
    next(stream)
    engine.generate([fresh_prompt(16) for _ in range(18)], params(1), routed_dp_rank=1)
    stream.close()

    steps = inside(engine, "decode-0", lambda actor: vars(actor._driver.ranks).pop("launch") and actor.steps)
    steps = [step for step in steps if step.plans[0].counts == [1]]
    prefills = [index for index, step in enumerate(steps) if max(step.plans[1].counts, default=0) > 1]
    assert len(prefills) > 4 and min(np.diff(prefills)) == 4


def test_the_launch_says_that_the_cadence_stays_fixed(caplog, tmp_path):
    with pytest.raises(pdray.PdrayError):  # the folder holds no model
        pdray.launch(tmp_path, dp_attention=2, **CADENCE)
    assert "interval_chunked_only has no effect" in caplog.text


def test_a_small_soak_in_place(served):
    engine, checkpoints = served
    engine.update_weights(checkpoints[0].tensors(), "default")
    ranks = len(rank_pids(engine, "decode-0"))
    counts = soak(engine, checkpoints, 10, conversations=8 * ranks, modes=["in_place"])  # more than the pools hold
    assert counts["samples that spanned versions"] > 0
    assert counts["pages restored from the host tier"] > 0
    assert counts["tokens checked"] > 0.5 * counts["tokens"] > 0


@faults(("SIGSTOP", "commit"))
def test_losing_a_rank_loses_no_request(served, fault, moment):
    assert_outlives_a_rank(*served, "decode-0", fault, moment)
