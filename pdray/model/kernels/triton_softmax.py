"""The online softmax over paged keys, from which each attention kernel is built."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math

import triton
import triton.language as tl

from pdray.model.batch import Batch
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PAGE_TOKENS

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_MIN_DOT_SIZE = 16


class PagedContexts:
    """Where a step's rows find their keys, in the form that the attention kernels take."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self.kv_heads, self.group, head_dim = cache.pool.shape[1], cache.group_size, cache.pool.shape[-1]
        head_bytes = head_dim * cache.pool.itemsize  # full tiles of wide heads would overflow shared memory
        self.block_keys = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
        self.most_rows = max(128 if head_bytes <= 256 else 32, dot_size(self.group))  # in one tile
        scale = math.log2(math.e) / math.sqrt(head_dim)  # the softmax is taken in base 2
        strides = (cache.page_table.stride(0), *cache.layers[0].stride()[:4])
        self.arguments = (batch.slots, batch.positions, cache.page_table, *strides, scale)
        self.sizes = {
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "HEAD_DIM": head_dim,
            "BLOCK_DIM": dot_size(head_dim),
            "BLOCK_KEYS": self.block_keys,
        }


def dot_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, 1 << (size - 1).bit_length())


@triton.jit
def empty_state(BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """An online softmax: the weighted values, the sum of the weights, and the score that has weight 1."""
    weighted = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    return weighted, tl.zeros((BLOCK_ROWS,), tl.float32), tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)


@triton.jit
def accumulate(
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
