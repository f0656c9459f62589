"""Cuts a step's attention into pieces for the C++ kernel, so that pages which rows share are read once."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Batch, Integers
from pdray.model.kernels.native_library import tables
from pdray.model.kernels.native_ops import addresses
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PAGE_TOKENS

_PIECE_QUERIES = 192  # for one KV head: enough to pay for staging its keys, and few enough to stay in the cache
_PIECE_KEYS = 1024  # when decoding, so that all threads can work on one long context
_MIN_SHARED_PAGES = 4  # fewer cost less to read again than to merge


class Piece(NamedTuple):
    """Tokens of the step that attend together to a range of the context."""

    tokens: list[int]
    first_key: int
    end_key: int


class NativeAttention:
    """One step's causal attention. It reads no cell beyond a row's context."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._layers = cache.layers
        self._attend = tables()[cache.pool.dtype].attend
        _, kv_heads, _, _, head_dim = cache.layers[0].shape
        tokens, heads = len(batch.positions), kv_heads * cache.group_size

        pieces = cut(batch, cache)
        spans, members = piece_arrays(pieces)
        token_starts = np.append(0, np.bincount(members).cumsum())
        self._tensors = (
            *map(torch.from_numpy, (spans, members, members.argsort(kind="stable"), token_starts)),
            *(batch.positions.contiguous(), batch.slots.contiguous(), cache.page_table),
            torch.empty(len(members), heads, head_dim + 2, dtype=torch.float32),
        )
        sizes = len(pieces), tokens, heads, kv_heads, head_dim, cache.page_table.stride(0), *cache.pool.stride()[:2]
        self._step = torch.tensor([*addresses(*self._tensors), *sizes])  # `Step` in attention.h

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        outputs = torch.empty_like(queries)
        self._attend(*addresses(self._step, queries, outputs), self._layers[layer].data_ptr())
        return outputs


def piece_arrays(pieces: list[Piece]) -> tuple[Integers, Integers]:
    """A row for each, as `Piece` in attention.h, and the tokens of all their members."""
    bounds = pairwise(np.cumsum([0, *(len(piece.tokens) for piece in pieces)]).tolist())
    spans = [(*own, piece.first_key, piece.end_key) for own, piece in zip(bounds, pieces, strict=True)]
    return np.array(spans), np.array([token for piece in pieces for token in piece.tokens], np.int64)


def cut(batch: Batch, cache: KVCache, unit_pages: int = 1, most_keys: int = _PIECE_KEYS) -> list[Piece]:
    """Pieces that cover each token's context once. The largest come first, so that threads finish together.

    Rows share pages in whole units.
    """
    most = max(1, _PIECE_QUERIES // cache.group_size)
    positions = batch.positions.numpy()
    decoding = batch.num_decodes
    pieces = []
    if decoding:
        pages = cache.page_table.numpy()[
            batch.slots.numpy()[:decoding], : positions[:decoding].max() // PAGE_TOKENS + 1
        ]
        pieces = [
            Piece(tokens[first : first + most], key, min(key + most_keys, end_key))
            for tokens, first_key, end_key in _prefix_tree(pages, positions[:decoding], unit_pages)
            for first in range(0, len(tokens), most)
            for key in range(first_key, end_key, most_keys)
        ]
    for start, end in pairwise([decoding, *batch.counts.cumsum()[decoding:].tolist()]):
        for first in range(start, end, most):
            tokens = list(range(first, min(first + most, end)))
            pieces.append(Piece(tokens, 0, int(positions[tokens[-1]]) + 1))
    return sorted(pieces, key=lambda piece: len(piece.tokens) * (piece.first_key - piece.end_key))


def _prefix_tree(pages: Integers, positions: Integers, unit_pages: int) -> Iterator[Piece]:
    """The edges of the tree that rows form by their leading pages. Each row ends in an edge of its own."""
    rows = np.arange(len(pages))
    pages = np.where(np.arange(pages.shape[1]) < positions[:, None] // PAGE_TOKENS, pages, -1 - rows[:, None])
    order = sorted(range(len(pages)), key=lambda row: pages[row].tobytes())
    differs = pages[order[1:]] != pages[order[:-1]]
    common = (differs.argmax(1) // unit_pages * unit_pages).tolist()  # leading pages, between neighbours
    branches = [(0, len(order), 0)]
    while branches:
        first, end, done = branches.pop()
        if end - first == 1:
            yield Piece([order[first]], done * PAGE_TOKENS, int(positions[order[first]]) + 1)
            continue
        shared = min(common[first : end - 1])
        if shared - done >= _MIN_SHARED_PAGES:
            yield Piece(order[first:end], done * PAGE_TOKENS, shared * PAGE_TOKENS)
            done = shared
        forks = [row + 1 for row in range(first, end - 1) if common[row] == shared]
        branches += [(*branch, done) for branch in pairwise([first, *forks, end])]
