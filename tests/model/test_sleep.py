"""What a rank holds on a GPU, as it sleeps and wakes on torch's meta device."""

import gc
import os
import weakref
from types import SimpleNamespace

import pytest
import torch

from pdray.actors.weights.rank_weights import RankWeights
from pdray.model import weights
from pdray.model.runner import Runner
from pdray.protocol.updates import GrantId, Writer
from pdray.transfer.agent import this_machine
from tests.model.driver import model_spec, runner_config
from tests.model.meta_gpu import MetaGpu
from tests.model.real_shapes import step_plan

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def nothing_is_pinned(monkeypatch):
    monkeypatch.setattr(weights, "pinned_in_pieces", lambda size, dtype: torch.empty(size, dtype=dtype))


def sleeping_rank(device="cuda"):
    runner = Runner(runner_config(model_spec(), device=device, dtype="bfloat16", max_sequences=4), asleep=True)
    return runner, RankWeights(runner.weights, SimpleNamespace(device=device, dtype="bfloat16", loopback=True), "rank")


@pytest.mark.parametrize("is_dropped", [False, True])
def test_nothing_stays_on_the_device_and_graphs_come_back_as_they_are_needed(is_dropped):
    with (gpu := MetaGpu()).watch() as device:
        runner, store = sleeping_rank()
        assert device.peak_bytes == 0
        captures = []
        for _ in range(2):
            store.unpark()
            runner.allocate_pool()
            runner.launch(step_plan(1))
            runner.collect()
            captures.append(len(gpu.graphs) - sum(captures))
            if is_dropped:
                store.drop()
            before = device.live_bytes
            store.open("update")
            store.seal("update")
            assert device.live_bytes - before == (0 if is_dropped else runner.weights.buffer.nbytes)

            runner.release_pool()
            store.park("update")
            gc.collect()
            assert device.live_bytes == 0
            store.commit()
            assert device.live_bytes == 0
    assert captures[0] > captures[1] == 4  # of the layers and of the head: the largest, and that for one row


def test_level_2_after_level_1_frees_the_weights():
    runner, store = sleeping_rank("cpu")
    store.unpark()
    store.park(None)
    parked = weakref.ref(runner.weights.buffer)
    store.drop()
    assert parked() is None


def test_weights_are_never_parked_where_a_stalled_writer_can_reach_them():
    with MetaGpu().watch():
        runner, store = sleeping_rank()
        store.drop()
        store.open("stalled")
        reachable = store.admit(GrantId("stalled", 0), Writer(this_machine(), os.getpid())).address
        assert runner.weights.buffer.data_ptr() == reachable
        store.unpark()
        store.open("next")
        store.seal("next")
        store.commit()
        store.park(None)
        assert runner.weights.buffer.is_cpu and runner.weights.buffer.data_ptr() != reachable
