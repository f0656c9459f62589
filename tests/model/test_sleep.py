"""What a rank holds on a GPU, as it sleeps and wakes on torch's meta device."""

import gc
from types import SimpleNamespace

import pytest
import torch

from pdray.actors.weights.rank_weights import RankWeights
from pdray.model import weights
from pdray.model.runner import Runner
from tests.model.driver import model_spec, runner_config
from tests.model.meta_gpu import MetaGpu
from tests.model.real_shapes import step_plan

pytest.importorskip("triton")


@pytest.mark.parametrize("is_dropped", [False, True])
def test_nothing_stays_on_the_device_and_graphs_come_back_as_they_are_needed(monkeypatch, is_dropped):
    monkeypatch.setattr(weights, "pinned_in_pieces", lambda size, dtype: torch.empty(size, dtype=dtype))
    config, gpu = runner_config(model_spec(), device="cuda", dtype="bfloat16", max_sequences=4), MetaGpu()
    with gpu.watch() as device:
        runner = Runner(config, asleep=True)
        store = RankWeights(runner.weights, SimpleNamespace(device="cuda", dtype="bfloat16"), "rank")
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
