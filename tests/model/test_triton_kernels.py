"""The Triton kernels against their PyTorch twins: on a GPU, or in the interpreter if that is on."""

import itertools
import math

import numpy as np
import pytest
import torch

from pdray.model.backend import Backend, torch_kernels, triton_kernels
from pdray.model.batch import Batch, token_table
from pdray.model.kernels.interface import HeadNorm, Placement
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PoolGeometry, pages_for
from pdray.protocol.plan import PageGrant, StepPlan
from tests.model.driver import (
    assert_matches_transformers,
    generate,
    load_runner,
    model_spec,
    random_prompts,
    runner_config,
)
from tests.model.triton_support import DEVICE, DTYPES, INTERPRETED, MARKS, assert_close, randn
from tests.models import save_random_model

pytestmark = MARKS


@pytest.fixture(params=DTYPES)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("size", [64, 576, 4096])
def test_add_rms_norm(dtype, size):
    arguments = randn(dtype, 3, size), randn(dtype, 3, size), randn(dtype, size), 0.1
    assert_close(triton_kernels().add_rms_norm(*arguments), torch_kernels().add_rms_norm(*arguments), dtype)


@pytest.mark.parametrize("size", [160, 2500])
def test_silu_mul(dtype, size):
    gate_up = randn(dtype, 3, 2 * size)
    assert_close(triton_kernels().silu_mul(gate_up), torch_kernels().silu_mul(gate_up), dtype)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 4, 128), (9, 3, 20)])
def test_rotate_and_store(dtype, heads, kv_heads, head_dim, normed):
    qkv = randn(dtype, 3, heads + 2 * kv_heads, head_dim)
    norm = HeadNorm(randn(dtype, head_dim), randn(dtype, head_dim), 0.1) if normed else None
    angles = randn(dtype, 3, 1, head_dim)
    pages, offsets = torch.tensor([[3, 0, 3], [15, 0, 2]], device=DEVICE)
    placement = Placement(angles.cos(), angles.sin(), pages, offsets)
    pool = randn(dtype, 4, kv_heads, 2, 2, 16, head_dim)
    expected_pool = pool.clone()

    queries = triton_kernels().rotate_and_store(qkv, norm, placement, pool[:, :, 1])
    expected = torch_kernels().rotate_and_store(qkv, norm, placement, expected_pool[:, :, 1])
    assert_close((queries, pool), (expected, expected_pool), dtype)


def assert_attention_matches(dtype, heads, kv_heads, head_dim, rows, first_page=0):
    """`rows` are (start, count). The Triton kernel finds NaN in every cell outside their contexts."""
    spec = model_spec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)
    config = runner_config(spec, device=DEVICE, dtype=dtype, max_sequences=len(rows))
    num_pages = sum(pages_for(start + count) for start, count in rows)
    cache = KVCache(config, PoolGeometry(first_page + num_pages, 0, 0))
    starts, counts = map(list, zip(*rows, strict=True))
    slots = list(reversed(range(len(rows))))
    table = token_table(StepPlan(slots=slots, starts=starts, counts=counts, token_ids=[0] * sum(counts)))
    batch = Batch.from_table(torch.from_numpy(table).to(DEVICE), np.array(counts))

    free = iter((first_page + torch.randperm(num_pages)).tolist())
    pages = [list(itertools.islice(free, pages_for(start + count))) for start, count in rows]
    cache.grant([PageGrant(slot, 0, own) for slot, own in zip(slots, pages, strict=True)])
    twin = torch_kernels().plan_attention(batch, cache)
    cache.pool[first_page:-1] = randn(dtype, num_pages, *cache.pool.shape[1:])
    queries = randn(dtype, sum(counts), heads, head_dim)
    expected = twin(queries, 1)

    cache.pool[-1] = math.nan
    for own, (start, count) in zip(pages, rows, strict=True):
        cache.pool[own[-1], :, :, :, (start + count - 1) % 16 + 1 :] = math.nan
    assert_close(triton_kernels().plan_attention(batch, cache)(queries, 1), expected, dtype)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 1, 128), (6, 2, 20), (1, 1, 64), (20, 1, 8)])
def test_attention_in_a_mixed_batch(dtype, heads, kv_heads, head_dim):
    assert_attention_matches(dtype, heads, kv_heads, head_dim, [(130, 1), (0, 70), (127, 45), (64, 2)])


@pytest.mark.parametrize("programs", [1, 12], ids=["whole contexts", "three splits"])
def test_attention_in_a_decode_batch(dtype, programs, monkeypatch):
    monkeypatch.setattr("pdray.model.kernels.triton_attention._BUSY_PROGRAMS", programs)
    assert_attention_matches(dtype, 2, 1, 32, [(0, 1), (63, 1), (64, 1), (500, 1)])


def test_attention_reaches_pages_beyond_32_bit_offsets():
    page_elements = 2 * 2 * 16 * 16
    assert_attention_matches("float16", 2, 1, 16, [(20, 1), (5, 30)], first_page=2**31 // page_elements)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_whole_gpu_path_matches_transformers(tmp_path, family, monkeypatch):
    monkeypatch.setattr("pdray.model.kernels.triton_attention._BUSY_PROGRAMS", 4)
    folder = save_random_model(tmp_path, family, num_key_value_heads=1)
    backend = Backend(triton_kernels(), capture=lambda run: run) if INTERPRETED else None
    runner = load_runner(folder, backend, device=DEVICE, max_sequences=4)
    assert_matches_transformers(generate(runner, random_prompts(1, 14, 19), new_tokens=4, chunk=12), folder)
