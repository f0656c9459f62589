"""Top-k and top-p in Triton, by searching for the threshold instead of sorting."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

_INFINITY_BITS = tl.constexpr(0x7F800000)
_PIVOTS = tl.constexpr(8)  # more would save passes over a row, but cost more in arithmetic than those do


def search_lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    rows, size = scores.shape
    floors = scores.new_empty(rows, 1)
    _search_lowest_kept[(rows,)](
        scores.contiguous(), top_k.contiguous(), top_p.contiguous(), floors, SIZE=size, BLOCK=4096, num_warps=16
    )
    return floors


# The limits are rows of a table, so their alignment varies with the batch and must not recompile.
@triton.jit(do_not_specialize=["top_k", "top_p"])
def _search_lowest_kept(scores, top_k, top_p, floors, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """No score is positive, so the bits of its magnitude, its depth, are an integer that grows as it falls."""
    row = tl.program_id(0).to(tl.int64)
    own = scores + row * SIZE
    deepest = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, SIZE, BLOCK):
        columns = block + tl.arange(0, BLOCK)
        deepest = tl.maximum(deepest, _depth(tl.load(own + columns, columns < SIZE, 0.0)))
    limit = tl.minimum(tl.max(deepest), _INFINITY_BITS)  # a NaN is deeper still

    count, share = tl.load(top_k + row), tl.load(top_p + row)
    if count < SIZE:
        limit = _least_depth(own, limit, count.to(tl.float32), False, SIZE, BLOCK)
    if share < 1:
        mass = tl.max(_totals(own, tl.zeros((1,), tl.int32) + limit, True, SIZE, BLOCK))
        limit = _least_depth(own, limit, share * mass, True, SIZE, BLOCK)
    tl.store(floors + row, -limit.to(tl.float32, bitcast=True))


@triton.jit
def _least_depth(scores, high, goal, WEIGHTED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The least depth at which the total reaches the goal, or else `high`. It takes at most 11 passes."""
    low = 0
    while low < high:
        pivots = tl.minimum(low + ((high - low) // _PIVOTS + 1) * tl.arange(1, _PIVOTS + 1) - 1, high)
        reached = _totals(scores, pivots, WEIGHTED, SIZE, BLOCK) >= goal
        low = tl.max(tl.where(reached, low, pivots + 1))
        high = tl.min(tl.where(reached, pivots, high))
    return high


@triton.jit
def _totals(scores, pivots, WEIGHTED: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """For each pivot, the count or the mass of the scores that are no deeper."""
    totals = tl.zeros((pivots.shape[0], BLOCK), tl.float32)
    for block in range(0, SIZE, BLOCK):
        columns = block + tl.arange(0, BLOCK)[None, :]
        values = tl.load(scores + columns, columns < SIZE, 0.0)
        weights = tl.where(columns < SIZE, tl.exp(values) if WEIGHTED else 1.0, 0.0)
        totals += tl.where(_depth(values) <= pivots[:, None], weights, 0.0)
    return tl.sum(totals, 1)


@triton.jit
def _depth(scores):
    return scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF
