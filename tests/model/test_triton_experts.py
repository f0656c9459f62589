"""The grouped expert kernel and its PyTorch twin, against every expert run on every token."""

import math

import pytest
import torch
import torch.nn.functional as F

from pdray.model.kernels import torch_experts, triton_experts
from tests.model.triton_support import DEVICE, DTYPES, MARKS, SLOW_IF_INTERPRETED, assert_close, randn

pytestmark = MARKS


def dense_mixture(hidden, expert_ids, weights, gate_up, down, first_expert):
    gate, up = torch.einsum("th,eih->tei", hidden.double(), gate_up.double()).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", F.silu(gate) * up, down.double())
    held = first_expert + torch.arange(len(down), device=DEVICE)
    shares = ((expert_ids[:, :, None] == held) * weights[:, :, None].double()).sum(1)
    return torch.einsum("te,teh->th", shares, outputs).to(hidden.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "top_k", "size", "inner"),
    [(2, 2, 136, 40), (40, 3, 24, 20), pytest.param(150, 7, 72, 20, marks=SLOW_IF_INTERPRETED)],
)
def test_only_held_and_chosen_experts_count(dtype, tokens, top_k, size, inner):
    """Of eight experts, this rank holds 2 to 6. No token chooses expert 3, and the last token is padding."""
    torch.manual_seed(0)
    expert_ids = torch.tensor([0, 1, 2, 4, 5, 6, 7])[torch.rand(tokens, 7).topk(top_k).indices].to(DEVICE)
    expert_ids[0, :2], expert_ids[-1] = torch.tensor([6, 2]), -1
    hidden, weights = randn(dtype, tokens, size), randn("float32", tokens, top_k).softmax(1)
    gate_up, down = randn(dtype, 5, 2 * inner, size) / size**0.5, randn(dtype, 5, size, inner) / inner**0.5
    arguments = hidden, expert_ids, weights, gate_up, down, 2
    expected = dense_mixture(*arguments)

    hidden[-1] = weights[-1] = gate_up[1] = down[1] = math.nan
    assert_close(torch_experts.run_experts(*arguments), expected, dtype)
    assert_close(triton_experts.run_experts(*arguments), expected, dtype)
