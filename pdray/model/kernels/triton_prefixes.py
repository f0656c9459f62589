"""Attention to the pages that several decoding rows have in common, read once for all of them."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.triton_softmax import PagedContexts, accumulate, dot_size, empty_state
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PAGE_TOKENS

_TILE_MEMBERS = 16  # the usual size of a group; a larger one takes several tiles
_BUSY_PROGRAMS = 256  # about two for each multiprocessor of an H100, which is what shared memory allows
_MAX_SPLITS = 16
_MIN_BLOCK = 256


class PrefixResults(NamedTuple):
    lengths: Tensor  # [row], in tokens: whole blocks of keys, or 0 for a row that shares nothing
    partials: Tensor  # [row, head, split, dimension]
    log_masses: Tensor  # [row, head, split]
    splits: int


class SharedPrefixes:
    """Finds a step's groups from the page table, on the device, so that a CUDA graph finds them anew each time.

    A tile is up to `_TILE_MEMBERS` rows of one group, from anywhere in the batch.
    """

    def __init__(self, batch: Batch, cache: KVCache, contexts: PagedContexts, rows: int) -> None:
        self._contexts = contexts
        self._block_rows = min(dot_size(_TILE_MEMBERS * contexts.group), contexts.most_rows)
        members = self._block_rows // contexts.group
        self._full_tiles = triton.cdiv(rows, members)
        self._splits = min(triton.cdiv(_BUSY_PROGRAMS, self._full_tiles * contexts.kv_heads), _MAX_SPLITS)

        leaders, wanted, self.lengths = (batch.slots.new_empty(rows, dtype=torch.int32) for _ in range(3))
        self.tiles = leaders.new_full((rows, members), -1)
        self._num_tiles = leaders.new_zeros(1)
        # One size, and so one kernel, for any number of decodes. Only a graph can have more rows.
        block = triton.next_power_of_2(max(rows, cache.padding_slot, _MIN_BLOCK))
        sizes = {"MEMBERS": members, "BLOCK": block, "num_warps": 4 if block <= 512 else 16}
        _choose_prefixes[(rows,)](
            leaders,
            wanted,
            batch.slots,
            batch.positions,
            cache.page_table,
            cache.page_table.stride(0),
            BLOCK_KEYS=contexts.block_keys,
            BLOCK_PAGES=contexts.block_keys // PAGE_TOKENS,
            **sizes,
        )
        _form_tiles[(rows,)](leaders, wanted, self.lengths, self.tiles, self._num_tiles, **sizes)

    def attend(self, queries: Tensor, layer_kv: Tensor) -> PrefixResults:
        contexts, (rows, members), (_, heads, head_dim) = self._contexts, self.tiles.shape, queries.shape
        partials = queries.new_empty(rows, heads, self._splits, head_dim, dtype=torch.float32)
        log_masses = partials.new_empty(rows, heads, self._splits)
        _attend_prefixes[(contexts.kv_heads, self._splits, self._full_tiles)](
            queries,
            layer_kv,
            partials,
            log_masses,
            self.lengths,
            self.tiles,
            self._num_tiles,
            *contexts.arguments,
            **contexts.sizes,
            MEMBERS=members,
            BLOCK_ROWS=self._block_rows,
            num_warps=8 if self._block_rows >= 128 else 4,
        )
        return PrefixResults(self.lengths, partials, log_masses, self._splits)


@triton.jit(do_not_specialize=["slots", "positions"])
def _choose_prefixes(
    leaders,
    wanted,
    slots,
    positions,
    page_table,
    slot_stride,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Follows a row's pages while any other row has the same, and picks the length that saves it most reading.

    Prefixes nest, as a system prompt does in a group's prompt. The leader is the first row that has the pick.
    """
    row, others = tl.program_id(0), tl.arange(0, BLOCK)
    alike = others < tl.num_programs(0)
    own_position, their_positions = tl.load(positions + row), tl.load(positions + others, alike, 0)
    own_pages = page_table + tl.load(slots + row) * slot_stride
    their_pages = page_table + tl.load(slots + others, alike, 0) * slot_stride

    leader, best_length, best_saving = row, 0, 0.0
    length, sharers = BLOCK_KEYS, tl.num_programs(0)
    while (sharers > 1) & (length <= own_position):
        columns = (length // BLOCK_KEYS - 1) * BLOCK_PAGES + tl.arange(0, BLOCK_PAGES)[None, :]
        alike &= length <= their_positions  # past its position, a row's table holds an earlier owner's pages
        differs = tl.load(their_pages[:, None] + columns, alike[:, None], -1) != tl.load(own_pages + columns)
        alike &= tl.sum(differs.to(tl.int32), 1) == 0
        sharers = tl.sum(alike.to(tl.int32))
        saving = length * (1.0 - 1.0 / tl.minimum(sharers, MEMBERS))
        if (sharers > 1) & (saving > best_saving):
            leader, best_length, best_saving = tl.min(tl.where(alike, others, BLOCK)), length, saving
        length += BLOCK_KEYS
    tl.store(leaders + row, leader)
    tl.store(wanted + row, best_length)


@triton.jit
def _form_tiles(leaders, wanted, lengths, tiles, num_tiles, MEMBERS: tl.constexpr, BLOCK: tl.constexpr):
    """Rows that picked one length and one leader are a group. The first member of each tile writes it."""
    row, others = tl.program_id(0), tl.arange(0, BLOCK)
    inside, length = others < tl.num_programs(0), tl.load(wanted + row)
    same_leader = tl.load(leaders + others, inside, -1) == tl.load(leaders + row)
    together = same_leader & (tl.load(wanted + others, inside, -1) == length)
    shares = tl.sum(together.to(tl.int32)) > 1
    tl.store(lengths + row, tl.where(shares, length, 0))
    rank = tl.sum((together & (others < row)).to(tl.int32))
    if shares & (rank % MEMBERS == 0):
        tile = tl.atomic_add(num_tiles, 1)  # the tiles' order varies, but no result depends on it
        places = tl.cumsum(together.to(tl.int32), 0) - 1 - rank
        tl.store(tiles + tile * MEMBERS + places, others, together & (places >= 0) & (places < MEMBERS))


@triton.jit(do_not_specialize=["slots", "positions"])
def _attend_prefixes(
    queries,
    kv,
    partials,
    log_masses,
    lengths,
    tiles,
    num_tiles,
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
    MEMBERS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """A few programs take the tiles in turns, so a step without any pays only for starting those few."""
    kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    rows, dims = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    head_kv = kv + kv_head * head_stride
    strides = (page_stride, value_stride, token_stride)
    for tile in range(tl.program_id(2), tl.load(num_tiles), tl.num_programs(2)):
        first = tl.load(tiles + tile * MEMBERS)
        length = tl.load(lengths + first)
        share = tl.cdiv(length, splits * BLOCK_KEYS) * BLOCK_KEYS
        begin = split * share
        if begin < length:
            tokens = tl.load(tiles + tile * MEMBERS + rows // GROUP, rows < MEMBERS * GROUP, -1).to(tl.int64)
            heads = (tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP
            real = (tokens >= 0)[:, None] & (dims < HEAD_DIM)[None, :]
            query = tl.load(queries + heads[:, None] * HEAD_DIM + dims[None, :], real, 0.0)
            pages, end = page_table + tl.load(slots + first) * slot_stride, tl.minimum(begin + share, length)
            state = empty_state(BLOCK_ROWS, BLOCK_DIM)
            weighted, mass, peak = accumulate(
                state, query, None, head_kv, pages, strides, begin, end, scale, HEAD_DIM, BLOCK_KEYS
            )
            results = heads * splits + split
            tl.store(partials + results[:, None] * HEAD_DIM + dims[None, :], weighted / mass[:, None], real)
            tl.store(log_masses + results, peak + tl.log2(mass), tokens >= 0)
