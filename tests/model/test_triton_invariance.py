"""The Triton kernels of `deterministic`: right, and the same for a token in any company."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pdray.model.backend import Backend, invariant_triton_kernels
from pdray.model.batch import Batch
from pdray.model.kernels import triton_invariant_attention, triton_invariant_linear
from tests.model import fp8_matrices
from tests.model.node import Node
from tests.model.schedules import alone, differences, requests, shuffled
from tests.model.test_triton_attention import LAYER, Row, assert_attention_matches, build_step, each_dtype
from tests.model.test_triton_experts import dense_mixture
from tests.model.triton_support import DEVICE, INTERPRETED, MARKS, SLOW_IF_INTERPRETED, assert_close, randn
from tests.models import HYBRID, save_random_model

pytestmark = MARKS
KERNELS = invariant_triton_kernels()


@pytest.fixture(autouse=True)
def rows_multiplied_alike(monkeypatch):
    """A GPU takes every row of a tile by the same instructions. The BLAS under the interpreter does not."""
    if INTERPRETED:
        matmul = np.matmul
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a[:, None], b, dtype=dtype)[:, 0])


def assert_same_in_any_company(compute, *inputs):
    whole = compute(*inputs)
    for tokens in slice(0, 1), slice(-1, None), slice(3, 40):
        assert torch.equal(compute(*(each[tokens] for each in inputs)), whole[tokens])
    return whole


@each_dtype
@pytest.mark.parametrize("wide", [False, True])
def test_product(dtype, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(triton_invariant_linear, "_WIDE_MATRIX", 1)
    torch.manual_seed(0)
    inputs, weight, bias = randn(dtype, 600, 144), randn(dtype, 70, 144) / 12, randn(dtype, 70)
    exact = F.linear(inputs.double(), weight.double())
    rounded = assert_same_in_any_company(lambda some: KERNELS.linear(some, weight, bias), inputs)
    assert_close(rounded, (exact + bias).to(inputs.dtype), dtype)
    assert_close(KERNELS.linear_to_float32(inputs[:5], weight), exact[:5].float(), "float32")


@each_dtype
def test_product_in_fp8(dtype):
    torch.manual_seed(0)
    matrix, floats = fp8_matrices.random_matrix(*fp8_matrices.WINDOWS[2], DEVICE)
    inputs = randn(dtype, 70, floats.shape[1])
    outputs = assert_same_in_any_company(lambda some: KERNELS.linear(some, matrix, None), inputs)
    assert_close(outputs, F.linear(inputs.double(), floats.double()).to(inputs.dtype), dtype)


@pytest.mark.parametrize("tokens", [41, pytest.param(140, marks=SLOW_IF_INTERPRETED)])
@each_dtype
def test_experts(dtype, tokens):
    torch.manual_seed(0)
    weights, expert_ids = randn("float32", tokens, 3).softmax(1).topk(2)
    routed, held = (
        (randn(dtype, tokens, 72), expert_ids, weights),
        (randn(dtype, 3, 40, 72) / 8, randn(dtype, 3, 72, 20) / 4, 0),
    )
    outputs = assert_same_in_any_company(lambda *some: KERNELS.run_experts(*some, *held), *routed)
    assert_close(outputs, dense_mixture(*routed, *held), dtype)


@pytest.fixture
def short_spans(monkeypatch):
    """So that a split has several spans even in a short context."""
    monkeypatch.setattr(triton_invariant_attention, "_SPAN_KEYS", 64)
    monkeypatch.setattr(triton_invariant_attention, "INVARIANT_SPLITS", 2)


ROWS = [Row(0), Row(200), Row(0, 3), Row(61, 6), Row(126, 4)]
each_shape = pytest.mark.parametrize(
    "shape",
    [(3, 1, 20), *(pytest.param(each, marks=SLOW_IF_INTERPRETED) for each in [(8, 2, 128), (1, 1, 256), (70, 1, 8)])],
    ids=str,
)


@each_dtype
@each_shape
def test_attention_is_right(short_spans, dtype, shape):
    assert_attention_matches(dtype, *shape, ROWS, plan=KERNELS.plan_attention)


@pytest.mark.parametrize("rows", [pytest.param([Row(2100), Row(250, 40), Row(2040, 20)], marks=SLOW_IF_INTERPRETED)])
@each_dtype
def test_attention_is_right_in_spans_of_full_length(dtype, rows):
    assert_attention_matches(dtype, 4, 1, 32, rows, plan=KERNELS.plan_attention, as_in_a_graph=True)


@each_dtype
@each_shape
def test_attention_is_that_of_each_token_alone(short_spans, dtype, shape):
    batch, cache, _ = build_step(dtype, *shape, ROWS)
    table = torch.stack([batch.token_ids, batch.positions, batch.slots])
    queries = randn(dtype, table.shape[1], shape[0], shape[2])
    tokens = zip(table.split(1, 1), queries.split(1), strict=True)
    single = torch.cat([KERNELS.plan_attention(Batch.of_decodes(own), cache)(query, LAYER) for own, query in tokens])
    for form in batch, Batch.of_decodes(table):
        assert torch.equal(KERNELS.plan_attention(form, cache)(queries, LAYER), single)


@pytest.mark.parametrize("family", [pytest.param(each, marks=SLOW_IF_INTERPRETED) for each in ("qwen3", HYBRID)])
def test_graphs_and_eager_steps_agree_under_any_schedule(short_spans, tmp_path, family):
    """A step of up to 8 tokens takes the form that a graph does."""
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 500}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if family == HYBRID else {}
    backend = Backend(KERNELS, capture=lambda run: run) if INTERPRETED else None
    settings = {"device": DEVICE, "deterministic": True, "max_sequences": 3, "max_step_tokens": 8}
    node, wanted = Node(save_random_model(tmp_path, family, **small), backend=backend, **settings), requests(3, 18, 3)
    assert differences(shuffled(node, wanted, seed=1), alone(node, wanted)) == []
