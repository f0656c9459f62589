"""The stand-in for a GPU notices faults that are planted in the real runner."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pdray.model import upload
from pdray.model.backend import triton_kernels
from pdray.model.decoder import Decoder
from pdray.model.layers.projection import Projection
from pdray.protocol.shard import Shard
from tests.model.meta_gpu import CaptureError
from tests.model.real_shapes import QWEN3_8B, MetaRunner, step_plan

FEW_GRAPHS = {"max_sequences": 1, "max_step_tokens": 1}
WAITS = {
    "blocking upload": lambda hidden: torch.tensor([1.0], device="cuda"),
    "upload with pageable memory": lambda hidden: torch.ones(2).to(hidden.device, non_blocking=True),
    "blocking download": lambda hidden: hidden.cpu(),
    "_local_scalar_dense": lambda hidden: bool(hidden.sum() > 0),
    "nonzero": lambda hidden: hidden.nonzero(),
    "index": lambda hidden: hidden[hidden > 0],
    "index of a host tensor": lambda hidden: hidden[torch.zeros(1, dtype=torch.int64)],
    "synchronize": lambda hidden: torch.cuda.synchronize(),
}


def plant(monkeypatch, fault):
    """Into each of the decoder's products, those of the head among them."""

    def with_fault(product):
        return lambda self, hidden: (fault(hidden), product(self, hidden))[1]

    monkeypatch.setattr(Projection, "__call__", with_fault(Projection.__call__))
    monkeypatch.setattr(Decoder, "logits", with_fault(Decoder.logits))


@pytest.fixture(scope="module")
def eager():
    return MetaRunner(QWEN3_8B, decodes=False, **FEW_GRAPHS)


@pytest.mark.parametrize("cause", WAITS)
def test_wait_is_counted_in_a_step_and_refused_in_a_capture(eager, cause, monkeypatch):
    assert eager.step(step_plan(0, 5, samplings=())).waits == []
    plant(monkeypatch, WAITS[cause])
    assert eager.step(step_plan(0, 5, samplings=())).waits == [cause] * 4
    with pytest.raises(CaptureError):
        MetaRunner(QWEN3_8B, **FEW_GRAPHS)


def test_upload_is_counted_in_a_step_and_refused_in_a_capture(eager, monkeypatch):
    before = eager.step(step_plan(0, 5, samplings=()))
    plant(monkeypatch, lambda hidden: upload.upload(np.zeros(3), hidden.device))
    after = eager.step(step_plan(0, 5, samplings=()))
    assert (after.uploads, after.waits) == (before.uploads + 4, [])
    with pytest.raises(CaptureError, match="host tensor"):
        MetaRunner(QWEN3_8B, **FEW_GRAPHS)


def test_number_in_a_host_tensor_is_refused_in_a_capture(monkeypatch):
    scale = torch.tensor(2.0)
    plant(monkeypatch, lambda hidden: hidden * scale)
    with pytest.raises(CaptureError, match="mul has a host tensor"):
        MetaRunner(QWEN3_8B, **FEW_GRAPHS)


def test_launches_of_torch_and_of_triton_are_counted_but_views_are_not(eager, monkeypatch):
    before = eager.step(step_plan(0, 5, samplings=()))
    plant(monkeypatch, lambda hidden: triton_kernels().silu_mul(F.relu(hidden[1:].view(-1, 64))))
    assert eager.step(step_plan(0, 5, samplings=())).num_calls == before.num_calls + 4 * 2


def test_kernel_that_a_pointers_alignment_specialises_anew_is_noticed(eager, monkeypatch):
    plant(monkeypatch, lambda hidden: triton_kernels().silu_mul(hidden.new_empty(2, 2 * 12_288 + 1)[:, 1:]))
    assert [variant.name for variant in eager.step(step_plan(0, 5, samplings=())).compiled] == ["_silu_mul"]


def test_collective_that_only_a_graph_holds_is_noticed(monkeypatch):
    def collectives():
        return MetaRunner(QWEN3_8B, Shard(0, 2), **FEW_GRAPHS).step(step_plan(1)).collectives

    sound = collectives()
    monkeypatch.setattr("pdray.model.ranks.RankGroup.follow_first", lambda group, tensor: None)
    assert (sound[:-1], sound[-1][0]) == (collectives(), "broadcast")
