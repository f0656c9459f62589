"""Nodes whose ranks each hold a part of every tensor, over real gloo and UCX."""

import os
import signal

import psutil
import pytest

from tests.engines import wait_until
from tests.faults import rank_pids, wait_for_successor
from tests.ranks import assert_exact_through_updates, assert_outlives_a_rank, faults, launch_family


@pytest.fixture(scope="module")
def two_to_one(shared_ray, tmp_path_factory):
    with launch_family(tmp_path_factory.mktemp("tp"), "qwen3_moe", prefill_tp=2, node_timeout=4) as launched:
        yield launched


def test_results_match_transformers(two_to_one):
    assert_exact_through_updates(*two_to_one)


@faults(("SIGKILL", "launch"))
def test_losing_a_rank_loses_no_request(two_to_one, fault, moment):
    engine, checkpoints = two_to_one
    assert_outlives_a_rank(engine, checkpoints[1], "prefill-0", fault, moment)


def test_not_even_a_stopped_rank_outlives_its_leader(two_to_one):
    engine, _ = two_to_one
    leader, follower = map(psutil.Process, rank_pids(engine, "prefill-0"))
    raylet = leader.parent()
    follower.suspend()
    raylet.suspend()  # or Ray would end it, a moment later
    try:
        os.kill(leader.pid, signal.SIGKILL)
        wait_until(lambda: follower.status() == psutil.STATUS_ZOMBIE, timeout=4)
    finally:
        raylet.resume()
    wait_for_successor(engine, "prefill-0", leader.pid)


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "transport"),
    [
        pytest.param("llama", 2, 2, "direct", marks=pytest.mark.long),
        pytest.param("qwen2", 1, 2, "tcp"),
        pytest.param("qwen3", 4, 2, "direct", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 2, 4, "tcp", marks=pytest.mark.long),
        pytest.param("qwen3_moe", 1, 1, "direct", marks=pytest.mark.long),
    ],
)
def test_other_sizes_match_transformers(shared_ray, tmp_path, family, prefill_tp, decode_tp, transport):
    sizes = {"prefill_tp": prefill_tp, "decode_tp": decode_tp}
    with launch_family(tmp_path, family, **sizes, transport=transport, overlap=True) as launched:
        assert_exact_through_updates(*launched)
