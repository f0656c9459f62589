"""Paged attention in Triton with one kernel for every kind of row, which splits a context by position alone."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch, Integers
from pdray.model.kernels.interface import INVARIANT_SPLITS
from pdray.model.kernels.triton_delta_rule import follows
from pdray.model.kernels.triton_softmax import PagedContexts, accumulate, dot_size, empty_state
from pdray.model.kv_cache import KVCache
from pdray.model.upload import upload

_SPAN_KEYS = 256  # the spans of a context are dealt out among the splits in turn
_TILE_ROWS = 64  # a decode row uses few of them, but is bound by reading its keys all the same


class TritonInvariantAttention:
    """One step's causal attention, in tiles of a sequence's successive tokens.

    A tile never crosses a block of keys, so a token meets the same blocks in any tile. The kernel finds the tiles
    itself, so a graph can hold it. Samples that share pages each read them.
    """

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._layers, self._positions = cache.layers, batch.positions
        self._contexts = contexts = PagedContexts(batch, cache)
        self._rows = max(min(_TILE_ROWS, contexts.most_rows), dot_size(contexts.group))
        self._tile_tokens = min(1 << (self._rows // contexts.group).bit_length() - 1, contexts.block_keys)
        if batch.starts is None:
            self._firsts = torch.arange(len(batch.positions), device=batch.positions.device)
        else:
            self._firsts = upload(_tile_firsts(batch.starts, batch.counts, self._tile_tokens), batch.positions.device)

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        contexts, (tokens, heads, head_dim) = self._contexts, queries.shape
        partials = queries.new_empty(tokens, heads, INVARIANT_SPLITS, head_dim, dtype=torch.float32)
        log_masses, outputs = partials.new_empty(tokens, heads, INVARIANT_SPLITS), torch.empty_like(queries)
        splitting = {"SPLITS": INVARIANT_SPLITS, "SPAN_KEYS": _SPAN_KEYS}
        _attend_spans[(len(self._firsts) * contexts.kv_heads, INVARIANT_SPLITS)](
            queries,
            self._layers[layer],
            partials,
            log_masses,
            self._firsts,
            tokens,
            *contexts.arguments,
            **contexts.sizes,
            **splitting,
            BLOCK_ROWS=self._rows,
            TILE_TOKENS=self._tile_tokens,
        )
        _merge_spans[(tokens, heads)](
            partials, log_masses, outputs, self._positions, **splitting, HEAD_DIM=head_dim, BLOCK_DIM=dot_size(head_dim)
        )
        return outputs


def _tile_firsts(starts: Integers, counts: Integers, tile_tokens: int) -> Integers:
    """Spares a long step the programs that would find that they start no tile. Later tiles take longer, so lead."""
    within_row = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    positions = within_row + np.repeat(starts, counts)
    return np.flatnonzero((within_row == 0) | (positions % tile_tokens == 0))[::-1].copy()


@triton.jit(do_not_specialize=["num_tokens", "slots", "positions"])
def _attend_spans(
    queries,
    kv,
    partials,
    log_masses,
    firsts,
    num_tokens,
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
    BLOCK_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
):
    first, kv_head = tl.load(firsts + tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    split, start, slot = tl.program_id(1), tl.load(positions + first).to(tl.int32), tl.load(slots + first)
    is_within_tile = (start % TILE_TOKENS != 0) & follows(positions, slots, first - 1, num_tokens, start - 1, slot)
    if is_within_tile | (start < split * SPAN_KEYS):
        return
    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    members = rows // GROUP
    in_tile = follows(positions, slots, first + members, num_tokens, start + members, slot)
    in_tile &= start % TILE_TOKENS + members < TILE_TOKENS
    heads = ((first + members) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    real = in_tile[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], real, 0.0)

    head_kv, pages = kv + kv_head * head_stride, page_table + slot * slot_stride
    strides = (page_stride, value_stride, token_stride)
    last_seen = start + tl.where(in_tile, members, 0)
    context = tl.max(last_seen) + 1
    state = empty_state(BLOCK_ROWS, BLOCK_DIM)
    for begin in range(split * SPAN_KEYS, context, SPLITS * SPAN_KEYS):
        end = tl.minimum(begin + SPAN_KEYS, context)
        state = accumulate(state, query, last_seen, head_kv, pages, strides, begin, end, scale, HEAD_DIM, BLOCK_KEYS)
    weighted, mass, peak = state
    results = heads * SPLITS + split
    tl.store(partials + results[:, None] * HEAD_DIM + dims[None, :], weighted / mass[:, None], real)
    tl.store(log_masses + results, peak + tl.log2(mass), in_tile)


@triton.jit(do_not_specialize=["positions"])
def _merge_spans(
    partials,
    log_masses,
    outputs,
    positions,
    SPLITS: tl.constexpr,
    SPAN_KEYS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """A split whose first span lies beyond the token was never written."""
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, BLOCK_DIM)
    written = splits * SPAN_KEYS <= tl.load(positions + tl.program_id(0))
    log_mass = tl.load(log_masses + head * SPLITS + splits, written, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass))
    real = written[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(partials + (head * SPLITS + splits[:, None]) * HEAD_DIM + dims[None, :], real, 0.0)
    tl.store(outputs + head * HEAD_DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)
