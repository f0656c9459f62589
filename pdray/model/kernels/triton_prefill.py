"""Attention for prefill rows."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import numpy as np
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pdray.model.batch import Batch, Integers
from pdray.model.kernels.triton_softmax import PagedContexts, accumulate, empty_state
from pdray.model.kv_cache import KVCache
from pdray.model.upload import upload
from pdray.protocol.geometry import PAGE_TOKENS

_MIN_OPENING = 2048  # a shorter one gains less than gathering its keys costs
_OPENING_STEP = 1024  # cuDNN builds a plan for each new length, so it is given few
_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class PrefillAttention:
    """Gives the opening of each long prompt to torch's fused attention, and all other tokens to paged tiles.

    An opening sees only itself, so it is the square causal case, which is the one that cuDNN takes.
    """

    def __init__(self, batch: Batch, cache: KVCache, contexts: PagedContexts) -> None:
        self._contexts = contexts
        counts, ends = batch.counts, batch.counts.cumsum()
        lengths = np.zeros_like(counts)
        if batch.starts is not None and cache.pool.itemsize == 2:  # neither cuDNN nor flash attention takes float32
            lengths = np.where((batch.starts == 0) & (counts >= _MIN_OPENING), counts - counts % _OPENING_STEP, 0)
        self._openings = [
            (slice(first, first + length), cache.page_table[batch.slots[first : first + 1], : length // PAGE_TOKENS][0])
            for first, length in zip((ends - counts).tolist(), lengths.tolist(), strict=True)
            if length
        ]
        prefills = slice(batch.num_decodes, None)
        tiles = _tiles((ends - counts + lengths)[prefills], ends[prefills], contexts.most_rows // contexts.group)
        self._tiles = upload(tiles, cache.pool.device)

    def __call__(self, queries: Tensor, layer_kv: Tensor, outputs: Tensor) -> None:
        for tokens, pages in self._openings:
            outputs[tokens] = _attend_opening(queries[tokens], layer_kv, pages)
        # With no tile this runs nothing but still compiles, which a warm-up that is all opening relies on.
        contexts = self._contexts
        _attend_prefill[(len(self._tiles) * contexts.kv_heads,)](
            queries,
            layer_kv,
            outputs,
            self._tiles,
            *contexts.arguments,
            **contexts.sizes,
            BLOCK_ROWS=contexts.most_rows,
            num_warps=8 if contexts.most_rows >= 128 else 4,
        )


def _tiles(firsts: Integers, ends: Integers, tile_tokens: int) -> Integers:
    """Each tile's first token and length. A row's later tiles see more keys, so they are started first."""
    tiles = [
        (first, min(tile_tokens, end - first))
        for begin, end in zip(firsts.tolist(), ends.tolist(), strict=True)
        for first in range(begin, end, tile_tokens)
    ]
    return np.array(tiles[::-1], np.int64)


def _attend_opening(queries: Tensor, layer_kv: Tensor, pages: Tensor) -> Tensor:
    keys, values = layer_kv[pages].permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
    queries, keys, values = (part[None].transpose(1, 2) for part in (queries, keys, values))
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        outputs = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return outputs[0].transpose(0, 1)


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
    state = empty_state(BLOCK_ROWS, BLOCK_DIM)
    seen_by_all = start // BLOCK_KEYS * BLOCK_KEYS
    state = accumulate(state, query, None, head_kv, pages, strides, 0, seen_by_all, scale, HEAD_DIM, BLOCK_KEYS)
    last_seen, end = start + rows // GROUP, start + length
    weighted, mass, _ = accumulate(
        state, query, last_seen, head_kv, pages, strides, seen_by_all, end, scale, HEAD_DIM, BLOCK_KEYS
    )
    tl.store(outputs + cells, weighted / mass[:, None], real)
