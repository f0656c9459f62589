"""Products and attention in C++ that give a token the same bits, whatever else its step holds."""

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.fp8 import Fp8Matrix, Matrix
from pdray.model.kernels import native_fp8
from pdray.model.kernels.native_attention import Piece, cut, piece_arrays
from pdray.model.kernels.native_library import invariant_tables
from pdray.model.kernels.native_ops import addresses
from pdray.model.kv_cache import KVCache
from pdray.model.linear import by_expanded_rows, run_native
from pdray.protocol.geometry import PAGE_TOKENS

_BLOCK_PAGES = 64 // PAGE_TOKENS  # `BLOCK` in invariant_attention.h
_MOST_LANES = 16


def linear(inputs: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Fp8Matrix):
        return _linear_fp8(inputs, weight, bias)
    return run_native(invariant_tables()[weight.dtype].linear, inputs, weight, bias, inputs.dtype)


def linear_to_float32(inputs: Tensor, weight: Tensor) -> Tensor:
    return run_native(invariant_tables()[weight.dtype].linear_to_float32, inputs, weight, None, torch.float32)


def _linear_fp8(inputs: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> Tensor:
    """A matrix expanded to float32 has the same sums, provided that its blocks begin where vectors do."""
    if len(inputs) <= native_fp8.MOST_TOKENS or weight.first_column % _MOST_LANES:
        return native_fp8.linear(inputs, weight, bias, invariant_tables)
    wide = inputs.float()

    def product(rows: Fp8Matrix, own_bias: Tensor | None) -> Tensor:
        return linear(wide, native_fp8.dequantize(rows, torch.float32, invariant_tables), own_bias).to(inputs.dtype)

    return by_expanded_rows(product, weight, None if bias is None else bias.float())


class NativeInvariantAttention:
    """One step's causal attention. Pages that rows share are still read once."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._layers = cache.layers
        self._attend = invariant_tables()[cache.pool.dtype].attend
        _, kv_heads, _, _, head_dim = cache.layers[0].shape
        tokens, heads = len(batch.positions), kv_heads * cache.group_size

        rounds = _rounds(cut(batch, cache, _BLOCK_PAGES, cache.page_table.shape[1] * PAGE_TOKENS), tokens)
        self._tensors = (
            *map(torch.from_numpy, piece_arrays([piece for pieces in rounds for piece in pieces])),
            torch.from_numpy(np.cumsum([0, *map(len, rounds)])),
            *(batch.positions.contiguous(), batch.slots.contiguous(), cache.page_table),
            torch.empty(tokens, heads, head_dim + 2, dtype=torch.float32),
        )
        sizes = len(rounds), heads, kv_heads, head_dim, cache.page_table.stride(0), *cache.pool.stride()[:2]
        self._step = torch.tensor([*addresses(*self._tensors), *sizes])  # `InvariantStep` in invariant_attention.h

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        outputs = torch.empty_like(queries)
        self._attend(*addresses(self._step, queries, outputs), self._layers[layer].data_ptr())
        return outputs


def _rounds(pieces: list[Piece], num_tokens: int) -> list[list[Piece]]:
    """A piece runs in the round after that which holds its tokens' earlier keys. A round keeps the order given."""
    done, numbers = np.zeros(num_tokens, np.int64), [0] * len(pieces)
    for index in sorted(range(len(pieces)), key=lambda index: pieces[index].first_key):
        numbers[index] = done[pieces[index].tokens[0]]
        done[pieces[index].tokens] += 1
    return [[piece for piece, own in zip(pieces, numbers, strict=True) if own == n] for n in range(done.max())]
