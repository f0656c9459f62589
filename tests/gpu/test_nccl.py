"""NCCL among a node's ranks: as much of it as one GPU can show, and a node of two."""

import pytest
import torch

from pdray.model.graphs import CudaCapture
from pdray.model.ranks import InvariantRankGroup, join
from pdray.protocol.shard import Shard
from tests.engines import fresh_prompt, params
from tests.gpu.setup import DEVICE, MARKS, REHEARSAL, BFloat16Checkpoint, launch_in_bfloat16

pytestmark = MARKS


@pytest.mark.parametrize("invariant", [False, True])
def test_every_collective_can_be_replayed_from_a_graph(tmp_path, monkeypatch, invariant):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")  # as joining sets it, which must not outlast the test
    group = join(Shard(), str(tmp_path / "store"), DEVICE, timeout=60)
    group = InvariantRankGroup(group._backend) if invariant else group
    inputs, outputs = torch.zeros(2, 4, 8, dtype=torch.bfloat16, device=DEVICE)

    def step():
        rows = inputs * 2
        group.sum(rows)
        group.follow_first(rows)
        outputs.copy_(group.sum_own(group.gather(rows)))

    replay = step if REHEARSAL else CudaCapture()(step)
    inputs.fill_(3)
    replay()
    del replay  # NCCL cannot end a group while a graph holds its work
    assert outputs.unique().tolist() == [6]


@pytest.mark.skipif(not REHEARSAL and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_node_of_two_ranks_is_accurate_in_replayed_and_eager_steps(shared_ray, tmp_path):
    checkpoint = BFloat16Checkpoint(tmp_path, 0)
    with launch_in_bfloat16(checkpoint, prefill=0, tp=2, kv_tokens=4096, chunk_tokens=1024) as engine:
        for lengths in (1, 40), (1500, 17):
            prompts = [fresh_prompt(length) for length in lengths]
            checkpoint.assert_accurate(prompts, engine.generate(prompts, params(40)))
