"""Nodes whose ranks each hold a part of every tensor, over real gloo and UCX."""

import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import Future
from unittest import mock

import psutil
import pytest

from pdray import LaunchError
from pdray.actors.node.follower import Follower
from tests.engines import in_background, wait_until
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
    assert_outlives_a_rank(*two_to_one, "prefill-0", fault, moment)


@pytest.mark.long
def test_losing_a_decoding_rank_loses_no_request(shared_ray, tmp_path):
    with launch_family(tmp_path, "qwen3_moe", decode_tp=2, node_timeout=4) as launched:
        for fault, moment in ("SIGSTOP", "launch"), ("SIGKILL", "commit"):
            assert_outlives_a_rank(*launched, "decode-0", fault, moment)


def test_a_rank_that_ray_never_starts_is_named(monkeypatch):
    monkeypatch.setattr("pdray.actors.node.follower._START_TIMEOUT", 0.1)
    follower = Follower.__new__(Follower)
    follower.shard, follower.remote = mock.Mock(rank=3), mock.Mock()
    follower.remote.send().future = Future
    with pytest.raises(LaunchError, match=r"Ray did not start rank 3 within 0\.1 s"):
        follower.start(None, None, None, "", print)


def test_a_rank_that_falls_silent_while_starting_has_failed(monkeypatch):
    monkeypatch.setattr("pdray.actors.node.follower._START_TIMEOUT", 0.1)
    follower = Follower.__new__(Follower)
    follower.failure, (follower._socket, rank) = None, multiprocessing.Pipe()
    with rank:
        in_background(follower._listen, 0.01, print)
        assert wait_until(lambda: follower.failure) == "silent for over 0.1 s while starting"


def test_not_even_a_stopped_rank_outlives_its_leader(two_to_one):
    engine, _ = two_to_one
    leader, follower = map(psutil.Process, rank_pids(engine, "prefill-0"))
    raylet = leader.parent()
    follower.suspend()
    raylet.suspend()  # or Ray would end it, a moment later
    try:
        os.kill(leader.pid, signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):  # the raylet has the kernel reap its children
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
