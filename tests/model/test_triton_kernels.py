"""The Triton kernels against their PyTorch twins: on a GPU, or in the interpreter if that is on."""

import math

import pytest
import torch

from pdray.model.backend import Backend, torch_kernels, triton_kernels
from pdray.model.kernels.interface import HeadNorm, TokenPlacement
from pdray.model.kernels.triton_truncation import search_lowest_kept
from pdray.protocol.layers import DeltaNet
from pdray.protocol.plan import PageGrant, RowKind, Sampling, SlotSetup, StepPlan
from tests.model.delta import against_twin
from tests.model.driver import (
    assert_matches_transformers,
    generate,
    load_runner,
    random_prompts,
)
from tests.model.thresholds import by_sorting, hard_rows
from tests.model.triton_support import DEVICE, DTYPES, INTERPRETED, MARKS, SLOW_IF_INTERPRETED, assert_close, randn
from tests.models import HYBRID, save_random_model

pytestmark = MARKS


@pytest.fixture(params=DTYPES)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize(("size", "offset"), [(64, 0.0), (576, 1.0), (4096, 0.0)])
def test_add_rms_norm(dtype, size, offset):
    arguments = randn(dtype, 3, size), randn(dtype, 3, size), randn(dtype, size), 0.1, offset
    assert_close(triton_kernels().add_rms_norm(*arguments), torch_kernels().add_rms_norm(*arguments), dtype)


@pytest.mark.parametrize("size", [160, 2500])
def test_silu_mul(dtype, size):
    gate_up = randn(dtype, 3, 2 * size)
    assert_close(triton_kernels().silu_mul(gate_up), torch_kernels().silu_mul(gate_up), dtype)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotary", "offset"), [(4, 4, 128, 128, 0.0), (9, 3, 20, 6, 1.0)]
)
def test_rotate_and_store(dtype, heads, kv_heads, head_dim, rotary, offset, normed):
    qkv = randn(dtype, 3, heads + 2 * kv_heads, head_dim)
    norm = HeadNorm(randn(dtype, head_dim), randn(dtype, head_dim), 0.1, offset) if normed else None
    angles = randn(dtype, 3, 1, rotary)
    pages, offsets = torch.tensor([[3, 0, 3], [15, 0, 2]], device=DEVICE)
    placement = TokenPlacement(angles.cos(), angles.sin(), pages, offsets)
    pool = randn(dtype, 4, kv_heads, 2, 2, 16, head_dim)
    expected_pool = pool.clone()

    queries = triton_kernels().rotate_and_store(qkv, norm, placement, pool[:, :, 1])
    expected = torch_kernels().rotate_and_store(qkv, norm, placement, expected_pool[:, :, 1])
    assert_close((queries, pool), (expected, expected_pool), dtype)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(12, 36), pytest.param(128, 128, marks=SLOW_IF_INTERPRETED)])
@pytest.mark.parametrize("as_decodes", [False, True], ids=["chunked", "recurrent"])
def test_delta_rule(dtype, as_decodes, key_dim, value_dim):
    spec = DeltaNet(num_key_heads=2, num_value_heads=4, key_dim=key_dim, value_dim=value_dim, conv_width=4)
    rows = [(9, 1), (0, 1), (1, 2), (0, 5 if as_decodes else 70), (40, 4)]
    assert_close(*against_twin(triton_kernels(), spec, rows, dtype, DEVICE, as_decodes), dtype)


@pytest.mark.parametrize(
    "family", ["qwen3", *(pytest.param(each, marks=SLOW_IF_INTERPRETED) for each in ("llama", HYBRID))]
)
def test_whole_gpu_path_matches_transformers(tmp_path, family, monkeypatch):
    monkeypatch.setattr("pdray.model.kernels.triton_decode._BUSY_PROGRAMS", 4)
    folder = save_random_model(tmp_path, family, num_key_value_heads=1)
    backend = Backend(triton_kernels(), capture=lambda run: run) if INTERPRETED else None
    runner = load_runner(folder, backend, device=DEVICE, max_sequences=4, max_step_tokens=16)
    assert_matches_transformers(generate(runner, random_prompts(1, 14, 19), new_tokens=4, chunk=12), folder)


def test_rejected_drafts_leave_no_mark_on_a_recurrent_state(tmp_path):
    folder = save_random_model(tmp_path, "qwen3_5_text", num_hidden_layers=2, linear_num_key_heads=1)
    plain = load_runner(folder)
    backend = Backend(triton_kernels(), capture=None) if INTERPRETED else None
    drafting = load_runner(folder, backend, device=DEVICE, speculation=True, max_sequences=1, max_step_tokens=4)

    def step(runner, start, token, *drafts):
        rows = range(1 + len(drafts))
        plan = StepPlan(slots=[0] * len(rows), states=[0] * len(rows), counts=[1] * len(rows), sampled_rows=[*rows])
        plan.kinds, plan.token_ids = [RowKind.DECODE] + [RowKind.DRAFT] * len(drafts), [token, *drafts]
        plan.starts = [start + row for row in rows]
        if not start:
            plan.grants, plan.setups = [PageGrant(0, 0, [0])], [SlotSetup(0, Sampling(), 0, 1, [])]
        runner.launch(plan)
        return runner.collect()

    tokens, logprobs = [5], []
    for start in range(3):
        result = step(plain, start, tokens[-1])
        tokens, logprobs = tokens + result.token_ids, logprobs + result.logprobs
    first, second = step(drafting, 0, *tokens[:2], tokens[2] ^ 1, 7), step(drafting, 2, tokens[2])
    assert first.token_ids[:2] + second.token_ids == tokens[1:]
    assert first.logprobs[:2] + second.logprobs == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.parametrize("size", [300, pytest.param(20_000, marks=SLOW_IF_INTERPRETED)])
def test_threshold_search_finds_what_sorting_does(size):
    scores, top_k, top_p = (part.to(DEVICE) for part in hard_rows(size))
    assert search_lowest_kept(scores, top_k, top_p).tolist() == by_sorting(scores.cpu(), top_k.cpu(), top_p.cpu())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_threshold_search_gets_past_a_row_of_nan():
    rows = [[math.nan] * 4, [-3.0, 0.0, -0.5, -2.0]], [[3], [3]], [[0.9], [0.9]]
    assert search_lowest_kept(*(torch.tensor(part, device=DEVICE) for part in rows))[1].item() == -0.5
