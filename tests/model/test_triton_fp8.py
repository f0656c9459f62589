"""The Triton kernels for FP8, against products with the dequantised matrices."""

import pytest
import torch
import torch.nn.functional as F

from pdray.model.kernels import torch_experts, triton_experts, triton_fp8
from tests.model.fp8_matrices import WINDOWS, every_value, random_matrix, random_stack
from tests.model.triton_support import DEVICE, DTYPES, MARKS, SLOW_IF_INTERPRETED, assert_close, randn

pytestmark = [*MARKS, pytest.mark.parametrize("dtype", DTYPES)]


def test_every_value_is_read_exactly(dtype):
    (matrix, expected), own = every_value(DEVICE), getattr(torch, dtype)
    assert torch.equal(triton_fp8.dequantize(matrix, own).float(), expected)
    assert torch.equal(triton_fp8.linear(torch.eye(127, dtype=own, device=DEVICE), matrix, None).float(), expected.T)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_each_value_meets_its_own_scale(dtype, window):
    torch.manual_seed(0)
    matrix, floats = random_matrix(*window, DEVICE)
    assert torch.equal(triton_fp8.dequantize(matrix, getattr(torch, dtype)), floats.to(getattr(torch, dtype)))
    for tokens, bias in (3, randn(dtype, len(floats))), (70, None):
        inputs = randn(dtype, tokens, floats.shape[1])
        expected = F.linear(inputs.double(), floats.double()) + (0 if bias is None else bias)
        assert_close(triton_fp8.linear(inputs, matrix, bias), expected.to(inputs.dtype), dtype)


@pytest.mark.parametrize("tokens", [3, pytest.param(130, marks=SLOW_IF_INTERPRETED)])
def test_experts(dtype, tokens):
    torch.manual_seed(0)
    (gate_up, wide_gate_up), (down, wide_down) = (
        random_stack(2, 2, 136, 150, DEVICE),
        random_stack(2, 1, 150, 136, DEVICE),
    )
    weights, expert_ids = randn("float32", tokens, 3).softmax(1).topk(2)
    hidden = randn(dtype, tokens, 150)
    expected = torch_experts.run_experts(hidden.float(), expert_ids, weights, wide_gate_up, wide_down, 1)
    assert_close(
        triton_experts.run_experts(hidden, expert_ids, weights, gate_up, down, 1), expected.to(hidden.dtype), dtype
    )
