"""Paged attention in Triton, in tiles that hold all the query heads of one KV head."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch, Integers
from pdray.model.kv_cache import KVCache
from pdray.model.upload import upload
from pdray.protocol.geometry import PAGE_TOKENS

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_MIN_DOT_SIZE = 16
_BUSY_PROGRAMS = 1024  # about eight for each multiprocessor of an H100
_MAX_SPLITS = 32


class TritonAttention:
    """One step's causal attention.

    Loads are masked to each row's context, so what lies beyond it, in a page or in the table, is never read.
    For rows of one token, the launch depends only on how many there are, which lets a CUDA graph hold it.
    """

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._cache = cache
        kv_heads, head_dim = cache.pool.shape[1], cache.pool.shape[-1]
        self._sizes = {
            "KV_HEADS": kv_heads,
            "GROUP": cache.group_size,
            "HEAD_DIM": head_dim,
            "BLOCK_DIM": _dot_size(head_dim),
        }
        scale = math.log2(math.e) / math.sqrt(head_dim)  # the softmax is taken in base 2
        strides = (cache.page_table.stride(0), *cache.layers[0].stride()[:4])
        self._arguments = (batch.slots, batch.positions, cache.page_table, *strides, scale)

        wide = head_dim * cache.pool.itemsize > 256  # full tiles of such heads would overflow shared memory
        self._block_keys = 32 if wide else 64
        self._prefill_rows = max(32 if wide else 128, _dot_size(cache.group_size))
        self._decodes = int((batch.counts == 1).sum())
        self._tiles = None
        if self._decodes < len(batch.counts):
            tiles = _prefill_tiles(batch.counts, self._prefill_rows // cache.group_size)
            self._tiles = upload(tiles, cache.pool.device)

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        outputs = torch.empty_like(queries)
        if self._decodes:
            self._decode(queries, self._cache.layers[layer], outputs)
        if self._tiles is not None:
            _attend_prefill[(len(self._tiles) * self._sizes["KV_HEADS"],)](
                queries,
                self._cache.layers[layer],
                outputs,
                self._tiles,
                *self._arguments,
                **self._sizes,
                BLOCK_ROWS=self._prefill_rows,
                BLOCK_KEYS=self._block_keys,
                num_warps=8 if self._prefill_rows >= 128 else 4,
            )
        return outputs

    def _decode(self, queries: Tensor, layer_kv: Tensor, outputs: Tensor) -> None:
        """Splits each context among several programs when the rows alone are too few to fill the GPU."""
        _, heads, head_dim = queries.shape
        kv_heads = self._sizes["KV_HEADS"]
        splits = min(triton.cdiv(_BUSY_PROGRAMS, self._decodes * kv_heads), _MAX_SPLITS)
        partials, log_masses = outputs, None
        if splits > 1:
            partials = queries.new_empty(self._decodes, heads, splits, head_dim, dtype=torch.float32)
            log_masses = partials.new_empty(self._decodes, heads, splits)
        _attend_decode[(self._decodes * kv_heads, splits)](
            queries,
            layer_kv,
            partials,
            log_masses,
            *self._arguments,
            **self._sizes,
            BLOCK_ROWS=_dot_size(self._cache.group_size),
            BLOCK_KEYS=self._block_keys,
        )
        if splits > 1:
            _merge_splits[(self._decodes * heads,)](
                partials,
                log_masses,
                outputs,
                splits,
                HEAD_DIM=head_dim,
                BLOCK_DIM=self._sizes["BLOCK_DIM"],
                BLOCK_SPLITS=_MAX_SPLITS,
            )


def _dot_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, 1 << (size - 1).bit_length())


def _prefill_tiles(counts: Integers, tile_tokens: int) -> Integers:
    """Each tile's first token and length. A row's later tiles see more keys, so they are started first."""
    tiles = [
        (first, min(tile_tokens, end - first))
        for count, end in zip(counts.tolist(), counts.cumsum().tolist(), strict=True)
        if count > 1
        for first in range(end - count, end, tile_tokens)
    ]
    return np.array(tiles[::-1])


# Slots and positions are rows of one table, so their alignment varies with the batch and must not recompile.
@triton.jit(do_not_specialize=["slots", "positions"])
def _attend_prefill(
    queries,
    kv,
    outputs,
    tiles,
    slots,
    positions,
    page_table,
    slot_stride,
    page_stride,
    head_stride,
    value_stride,
    token_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_token = tl.load(tiles + 2 * tile)
    length = tl.load(tiles + 2 * tile + 1).to(tl.int32)
    start = tl.load(positions + first_token).to(tl.int32)
    pages = page_table + tl.load(slots + first_token) * slot_stride

    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    heads = ((first_token + rows // GROUP) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    cells = heads[:, None] * HEAD_DIM + dims[None, :]
    real = (rows < length * GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + cells, real, 0.0)

    head_kv = kv + kv_head * head_stride
    strides = (page_stride, value_stride, token_stride)
    state = _empty_state(BLOCK_ROWS, BLOCK_DIM)
    seen_by_all = start // BLOCK_KEYS * BLOCK_KEYS
    state = _accumulate(state, query, None, head_kv, pages, strides, 0, seen_by_all, scale, HEAD_DIM, BLOCK_KEYS)
    last_seen, end = start + rows // GROUP, start + length
    weighted, mass, _ = _accumulate(
        state, query, last_seen, head_kv, pages, strides, seen_by_all, end, scale, HEAD_DIM, BLOCK_KEYS
    )
    tl.store(outputs + cells, weighted / mass[:, None], real)


@triton.jit(do_not_specialize=["slots", "positions"])
def _attend_decode(
    queries,
    kv,
    partials,
    log_masses,
    slots,
    positions,
    page_table,
    slot_stride,
    page_stride,
    head_stride,
    value_stride,
    token_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    context = tl.load(positions + token).to(tl.int32) + 1
    share = tl.cdiv(context, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = split * share
    end = tl.minimum(begin + share, context)
    pages = page_table + tl.load(slots + token) * slot_stride

    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    heads = tl.program_id(0).to(tl.int64) * GROUP + rows
    real = (rows < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], real, 0.0)

    head_kv = kv + kv_head * head_stride
    strides = (page_stride, value_stride, token_stride)
    state = _empty_state(BLOCK_ROWS, BLOCK_DIM)
    last_seen = tl.zeros_like(rows) + context - 1
    weighted, mass, peak = _accumulate(
        state, query, last_seen, head_kv, pages, strides, begin, end, scale, HEAD_DIM, BLOCK_KEYS
    )
    # A split beyond the context has no mass. It yields zeros, which its peak of -inf weighs at nothing.
    mass = tl.where(begin < end, mass, 1.0)
    results = heads * splits + split
    tl.store(partials + results[:, None] * HEAD_DIM + dims[None, :], weighted / mass[:, None], real)
    if log_masses is not None:
        tl.store(log_masses + results, peak + tl.log2(mass), rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials,
    log_masses,
    outputs,
    splits,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    parts, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    log_mass = tl.load(log_masses + head * splits + parts, parts < splits, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass))
    real = (parts < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(partials + (head * splits + parts[:, None]) * HEAD_DIM + dims[None, :], real, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(outputs + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


@triton.jit
def _empty_state(BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """An online softmax: the weighted values, the sum of the weights, and the score that has weight 1."""
    weighted = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    return weighted, tl.zeros((BLOCK_ROWS,), tl.float32), tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)


@triton.jit
def _accumulate(
    state,
    query,
    last_seen,
    head_kv,
    pages,
    strides,
    begin,
    end,
    scale,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Folds the keys from `begin` to `end` into the state.

    `last_seen` is the last position that each row may see; None means that the range is whole blocks, which
    all rows see. A row whose state is empty must see `begin`, or its peak would stay infinite.
    """
    weighted, mass, peak = state
    page_stride, value_stride, token_stride = strides
    dims = tl.arange(0, query.shape[1])[None, :]
    for block in range(begin, end, BLOCK_KEYS):
        columns = block + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + columns // _PAGE_TOKENS, columns < end, 0).to(tl.int64)
        cells = head_kv + (page * page_stride + columns % _PAGE_TOKENS * token_stride)[:, None] + dims
        real = (columns < end)[:, None] & (dims < HEAD_DIM)
        # Without "ieee", float32 is rounded to TF32. Other types ignore it.
        scores = tl.dot(query, tl.trans(tl.load(cells, real, 0.0)), input_precision="ieee") * scale
        if last_seen is not None:
            scores = tl.where(columns[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(cells + value_stride, real, 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    return weighted, mass, peak
