"""Attention for decode rows, whose launches depend only on how many rows there are."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import os

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.triton_prefixes import SharedPrefixes
from pdray.model.kernels.triton_softmax import PagedContexts, accumulate, dot_size, empty_state
from pdray.model.kv_cache import KVCache

NO_SHARING_VARIABLE = "PDRAY_BENCHMARK_NO_SHARED_PREFIX"  # lets a benchmark measure what sharing gains

_BUSY_PROGRAMS = 1024  # about eight for each multiprocessor of an H100
_MAX_SPLITS = 32
_MIN_SHARING_ROWS = 8  # fewer read too little KV, beside the weights, to repay another launch in each layer


class DecodeAttention:
    """Splits each context among several programs when the rows alone are too few to fill the GPU."""

    def __init__(self, batch: Batch, cache: KVCache, contexts: PagedContexts, rows: int) -> None:
        self._contexts, self._rows = contexts, rows
        self._splits = min(triton.cdiv(_BUSY_PROGRAMS, rows * contexts.kv_heads), _MAX_SPLITS)
        self._prefixes = None
        if rows >= _MIN_SHARING_ROWS and NO_SHARING_VARIABLE not in os.environ:
            self._prefixes = SharedPrefixes(batch, cache, contexts, rows)

    def __call__(self, queries: Tensor, layer_kv: Tensor, outputs: Tensor) -> None:
        contexts, rows, splits = self._contexts, self._rows, self._splits
        _, heads, head_dim = queries.shape
        prefixes = self._prefixes.attend(queries, layer_kv) if self._prefixes else (None, None, None, 0)
        partials, log_masses = outputs, None
        if splits > 1:
            partials = queries.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
            log_masses = partials.new_empty(rows, heads, splits)
        _attend_decode[(rows * contexts.kv_heads, splits)](
            queries,
            layer_kv,
            partials,
            log_masses,
            *prefixes,
            *contexts.arguments,
            **contexts.sizes,
            BLOCK_ROWS=dot_size(contexts.group),
        )
        if splits > 1:
            _merge_splits[(rows * heads,)](
                partials,
                log_masses,
                outputs,
                splits,
                HEAD_DIM=head_dim,
                BLOCK_DIM=dot_size(head_dim),
                BLOCK_SPLITS=_MAX_SPLITS,
            )


@triton.jit(do_not_specialize=["prefix_splits", "slots", "positions"])
def _attend_decode(
    queries,
    kv,
    partials,
    log_masses,
    prefix_lengths,
    prefix_partials,
    prefix_log_masses,
    prefix_splits,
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
    prefix = 0
    if prefix_lengths is not None:
        prefix = tl.load(prefix_lengths + token)
    share = tl.cdiv(context - prefix, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = prefix + split * share
    end = tl.minimum(begin + share, context)
    pages = page_table + tl.load(slots + token) * slot_stride

    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    heads = tl.program_id(0).to(tl.int64) * GROUP + rows
    real = (rows < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], real, 0.0)

    head_kv = kv + kv_head * head_stride
    strides = (page_stride, value_stride, token_stride)
    state = empty_state(BLOCK_ROWS, BLOCK_DIM)
    if prefix_lengths is not None:
        # The prefix's splits are dealt out among this row's. Those beyond its end were never written.
        prefix_share = tl.maximum(tl.cdiv(prefix, prefix_splits * BLOCK_KEYS), 1) * BLOCK_KEYS
        for part in range(split, tl.cdiv(prefix, prefix_share), splits):
            parts = heads * prefix_splits + part
            partial = tl.load(prefix_partials + parts[:, None] * HEAD_DIM + dims[None, :], real, 0.0)
            state = _absorb(state, partial, tl.load(prefix_log_masses + parts, rows < GROUP, 0.0))
    last_seen = tl.zeros_like(rows) + context - 1
    weighted, mass, peak = accumulate(
        state, query, last_seen, head_kv, pages, strides, begin, end, scale, HEAD_DIM, BLOCK_KEYS
    )
    # A split with nothing to read has no mass. It yields zeros, which its peak of -inf weighs at nothing.
    mass = tl.where(mass == 0, 1.0, mass)
    results = heads * splits + split
    tl.store(partials + results[:, None] * HEAD_DIM + dims[None, :], weighted / mass[:, None], real)
    if log_masses is not None:
        tl.store(log_masses + results, peak + tl.log2(mass), rows < GROUP)


@triton.jit
def _absorb(state, partial, log_mass):
    """Folds the result of attending to some other keys into the state."""
    weighted, mass, peak = state
    new_peak = tl.maximum(peak, log_mass)
    weight, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
    return weighted * decay[:, None] + partial * weight[:, None], mass * decay + weight, new_peak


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
