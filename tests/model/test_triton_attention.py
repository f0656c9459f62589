"""Paged attention in Triton, against attention over each row's gathered keys."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from pdray.model.batch import Batch, token_table
from pdray.model.kernels import triton_decode, triton_prefill, triton_prefixes
from pdray.model.kernels.triton_attention import TritonAttention
from pdray.model.kernels.triton_softmax import PagedContexts
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PoolGeometry, pages_for
from pdray.protocol.plan import PageGrant, StepPlan
from tests.model.driver import leading_ones, model_spec, runner_config
from tests.model.triton_support import DEVICE, DTYPES, MARKS, SLOW_IF_INTERPRETED, assert_close, randn

pytestmark = MARKS
LAYER = 1
each_dtype = pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(dtype, marks=SLOW_IF_INTERPRETED) for dtype in DTYPES[1:])]
)


class Row(NamedTuple):
    start: int
    count: int = 1
    shared: str = ""  # a letter for each of its first pages; rows with one letter in one place have the same page


def build_step(dtype, heads, kv_heads, head_dim, rows, first_page=0):
    """Scattered pages, with NaN in every cell that is outside the rows' contexts."""
    torch.manual_seed(0)
    names = [
        [*enumerate(row.shared), *((column, index) for column in range(len(row.shared), pages_for(sum(row[:2]))))]
        for index, row in enumerate(rows)
    ]
    distinct = dict.fromkeys(name for own in names for name in own)
    page_of = dict(zip(distinct, (first_page + torch.randperm(len(distinct))).tolist(), strict=True))
    pages = [[page_of[name] for name in own] for own in names]

    spec = model_spec(num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim)
    config = runner_config(spec, device=DEVICE, dtype=dtype, max_sequences=len(rows), context_length=4096)
    cache = KVCache(config, PoolGeometry(first_page + len(distinct), 0, 0))
    starts, counts, _ = map(list, zip(*rows, strict=True))
    slots = list(reversed(range(len(rows))))
    table = token_table(StepPlan(slots=slots, starts=starts, counts=counts, token_ids=[0] * sum(counts)))
    cache.grant([PageGrant(slot, 0, own) for slot, own in zip(slots, pages, strict=True)])
    cache.pool[first_page:-1] = randn(dtype, len(distinct), *cache.pool.shape[1:])
    cache.pool[-1] = math.nan
    for own, row in zip(pages, rows, strict=True):
        if len(own) > len(row.shared):
            cache.pool[own[-1], :, :, :, (row.start + row.count - 1) % 16 + 1 :] = math.nan
    batch = Batch.from_table(
        torch.from_numpy(table).to(DEVICE), np.array(counts), leading_ones(counts), np.array(starts)
    )
    return batch, cache, pages


def assert_attention_matches(
    dtype, heads, kv_heads, head_dim, rows, first_page=0, as_in_a_graph=False, plan=TritonAttention
):
    batch, cache, pages = build_step(dtype, heads, kv_heads, head_dim, rows, first_page)
    queries, expected = randn(dtype, len(batch.slots), heads, head_dim), []
    for own, row, query in zip(pages, rows, queries.double().split(batch.counts.tolist()), strict=True):
        context = cache.layers[LAYER][own].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, : row.start + row.count]
        keys, values = context.double().repeat_interleave(heads // kv_heads, 1)
        scores = torch.einsum("qhd,hkd->hqk", query, keys) / math.sqrt(head_dim)
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(row.start + 1)
        expected.append(torch.einsum("hqk,hkd->qhd", scores.masked_fill(future, -math.inf).softmax(2), values))
    if as_in_a_graph:
        batch = Batch.of_decodes(torch.stack([batch.token_ids, batch.positions, batch.slots]))
    assert_close(plan(batch, cache)(queries, LAYER), torch.cat(expected).to(queries.dtype), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(4, 1, 128), (6, 2, 20), *(pytest.param(*shape, marks=SLOW_IF_INTERPRETED) for shape in [(1, 1, 64), (20, 1, 8)])],
)
def test_mixed_batch(dtype, heads, kv_heads, head_dim):
    rows = [Row(130), Row(0, 70), Row(77), Row(127, 45), Row(64, 2)]
    assert_attention_matches(dtype, heads, kv_heads, head_dim, rows)


@each_dtype
@pytest.mark.parametrize("programs", [1, 12], ids=["whole contexts", "three splits"])
def test_decode_batch(dtype, programs, monkeypatch):
    monkeypatch.setattr(triton_decode, "_BUSY_PROGRAMS", programs)
    assert_attention_matches(dtype, 2, 1, 32, [Row(0), Row(63), Row(64), Row(500)])


def test_prompt_run_as_decode_rows_stays_causal_across_a_block_of_keys(monkeypatch):
    monkeypatch.setattr(triton_decode, "_BUSY_PROGRAMS", 1)
    monkeypatch.setattr(triton_prefixes, "_BUSY_PROGRAMS", 1)
    assert_attention_matches("float32", 4, 1, 16, [Row(70), Row(123, 9), Row(0, 2)], as_in_a_graph=True)


def test_widest_heads_are_read_a_page_at_a_time(monkeypatch):
    monkeypatch.setattr(triton_decode, "_BUSY_PROGRAMS", 1)
    monkeypatch.setattr(triton_prefixes, "_BUSY_PROGRAMS", 2)
    assert_attention_matches("float32", 2, 1, 256, [*[Row(35, shared="ab")] * 8, Row(20, 18)])


def test_pages_beyond_32_bit_offsets():
    page_elements = 2 * 2 * 16 * 16
    assert_attention_matches("float16", 2, 1, 16, [Row(20), Row(5, 30)], first_page=2**31 // page_elements)


@pytest.mark.parametrize(
    ("rows", "openings"),
    [([Row(9), Row(0, 70), Row(16, 64), Row(0, 40), Row(0, 96)], [64, 96]), ([Row(0, 64)], [64])],
    ids=["among other rows", "alone"],
)
def test_long_prompts_open_in_torchs_fused_attention(rows, openings, monkeypatch):
    attend, lengths = triton_prefill._attend_opening, []
    monkeypatch.setattr(triton_prefill, "_MIN_OPENING", 64)
    monkeypatch.setattr(triton_prefill, "_OPENING_STEP", 32)
    monkeypatch.setattr(triton_prefill, "_attend_opening", lambda *args: lengths.append(len(args[0])) or attend(*args))
    assert_attention_matches("float16", 4, 2, 16, rows)
    assert lengths == openings


SYSTEM = "s" * 4  # one block of keys
FIRST, SECOND = SYSTEM + "a" * 9, SYSTEM + "b" * 8
INTERLEAVED = {  # each row, and how many of its tokens it reads with others
    Row(210, shared=FIRST): 192,
    Row(192, shared=SECOND): 192,
    Row(100, shared=SYSTEM): 64,
    Row(0): 0,
    Row(280, shared=FIRST): 192,
    Row(200, shared="t" + FIRST[1:12]): 0,  # only its later pages are the group's
    Row(193, shared=SECOND): 192,
    Row(70, shared=FIRST): 64,  # its table goes on with the pages of its slot's last owner
    Row(208, shared=FIRST): 192,
}


def find_prefixes(heads, rows):
    batch, cache, _ = build_step("float16", heads, 1, 16, rows)
    prefixes = triton_prefixes.SharedPrefixes(batch, cache, PagedContexts(batch, cache), len(rows))
    tiles = [[row for row in tile if row >= 0] for tile in prefixes.tiles.tolist()]
    return prefixes.lengths.tolist(), sorted(filter(None, tiles))


def test_rows_are_grouped_by_the_prefix_that_saves_them_most():
    assert find_prefixes(4, list(INTERLEAVED)) == (list(INTERLEAVED.values()), [[0, 4, 8], [1, 6], [2, 7]])


def test_long_prefix_of_many_beats_a_slightly_longer_one_of_two():
    rows = [Row(260, shared="a" * 12 + "b" * 4)] * 2 + [Row(260, shared="a" * 12)] * 3
    assert find_prefixes(4, rows) == ([192] * 5, [[0, 1, 2, 3, 4]])


def test_large_group_takes_several_tiles():
    assert find_prefixes(40, [Row(64, shared=SYSTEM)] * 7) == ([64] * 7, [[0, 1, 2], [3, 4, 5], [6]])


def test_unrelated_rows_make_no_tile():
    assert find_prefixes(4, [Row(200), Row(200), Row(0), Row(0)]) == ([0] * 4, [])


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "own_programs", "prefix_programs"),
    [(6, 2, 1, 4), (4, 1, 18, 4), pytest.param(48, 1, 18, 1, marks=SLOW_IF_INTERPRETED)],
)
def test_shared_prefixes_change_no_result(dtype, heads, kv_heads, own_programs, prefix_programs, monkeypatch):
    monkeypatch.setattr(triton_decode, "_BUSY_PROGRAMS", own_programs)
    monkeypatch.setattr(triton_prefixes, "_BUSY_PROGRAMS", prefix_programs)
    assert_attention_matches(dtype, heads, kv_heads, 20, [*INTERLEAVED, Row(208, 3, FIRST)])


@pytest.mark.parametrize("shares", [True, False])
def test_benchmark_can_turn_sharing_off(shares, monkeypatch):
    searches = []
    monkeypatch.setattr(triton_decode, "SharedPrefixes", lambda *arguments: searches.append(arguments))
    if not shares:
        monkeypatch.setenv(triton_decode.NO_SHARING_VARIABLE, "1")
    TritonAttention(*build_step("float16", 4, 1, 16, list(INTERLEAVED))[:2])
    assert len(searches) == shares
