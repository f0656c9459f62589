"""Paged attention in PyTorch: rows of like size are gathered and attended together."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.batch import Batch, Integers
from pdray.model.kv_cache import KVCache
from pdray.protocol.geometry import PAGE_TOKENS, pages_for

_GATHER_BYTES = 8 << 20  # for one bucket and layer: bounds memory, and keeps the copy in the CPU's cache


class TorchAttention:
    """One step's causal attention. Everything but the arithmetic is worked out once for all layers."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        # Whole pages are gathered, and no mask can hide a NaN that an earlier owner left in one.
        opening = batch.positions % PAGE_TOKENS == 0
        fresh_pages = cache.page_table[batch.slots[opening], batch.positions[opening] // PAGE_TOKENS]
        cache.pool.index_fill_(0, fresh_pages, 0)

        self._blocks = cache.pool.flatten(0, 3)
        ends = batch.counts.cumsum()
        contexts = batch.positions.cpu().numpy()[ends - 1] + 1
        max_tokens = _GATHER_BYTES * PAGE_TOKENS // cache.layers[0][0].nbytes
        self._buckets = [
            _Bucket(batch, cache, ends[rows], batch.counts[rows], contexts[rows])
            for rows in _group_rows(batch.counts, contexts, max_tokens)
        ]

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        blocks = self._blocks[2 * layer :]
        outputs = queries.new_empty(queries.shape[0] + 1, *queries.shape[1:])  # padding goes to the last row
        for bucket in self._buckets:
            outputs.index_copy_(0, bucket.targets, bucket.attend(queries, blocks))
        return outputs[:-1]


def _group_rows(counts: Integers, contexts: Integers, max_tokens: int) -> Iterator[Integers]:
    """Groups rows whose queries and contexts round up to the same powers of two, to bound the padding."""
    sizes = np.ceil(np.log2([counts, np.maximum(contexts, 4 * PAGE_TOKENS)]))
    keys = sizes[0] * 64 + sizes[1]
    for key in np.unique(keys):
        rows = np.flatnonzero(keys == key)
        rows = rows[contexts[rows].argsort(kind="stable")]
        most = max(1, max_tokens // int(contexts[rows[-1]]))
        yield from np.array_split(rows, -(-len(rows) // most))


class _Bucket:
    """Rows padded to one number of queries and one length of context."""

    def __init__(self, batch: Batch, cache: KVCache, ends: Integers, counts: Integers, contexts: Integers) -> None:
        device = cache.pool.device
        _, kv_heads, layers, _, _, head_dim = cache.pool.shape
        self._rows, self._width, self._context = len(counts), int(counts.max()), int(contexts.max())

        tokens = (ends - counts)[:, None] + np.arange(self._width)
        real = tokens < ends[:, None]
        sources = torch.as_tensor(np.where(real, tokens, ends[:, None] - 1), device=device)
        self._sources = sources.flatten()
        self.targets = torch.as_tensor(np.where(real, tokens, len(batch.positions)), device=device).flatten()

        columns = torch.arange(self._context, device=device)
        positions = batch.positions[sources]
        pages = cache.page_table[batch.slots[sources[:, 0]], : pages_for(self._context)]
        pages = pages.masked_fill(columns[::PAGE_TOKENS] > positions[:, -1:], cache.padding_page)
        key_blocks = (pages[:, None] * kv_heads + torch.arange(kv_heads, device=device)[:, None]) * layers * 2
        self._block_ids = torch.stack([key_blocks, key_blocks + 1]).flatten()
        self._kv_shape = (2, self._rows, kv_heads, -1, head_dim)

        self._causal = self._width > 1 and bool((counts == contexts).all())
        self._mask = None
        if not self._causal and (self._width > 1 or contexts.min() < self._context):
            hidden = columns > positions[:, None, :, None]
            self._mask = cache.pool.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

    def attend(self, queries: Tensor, blocks: Tensor) -> Tensor:
        _, heads, head_dim = queries.shape
        queries = queries.index_select(0, self._sources)
        gathered = blocks.index_select(0, self._block_ids).view(self._kv_shape)
        keys, values = gathered[:, :, :, : self._context].unbind()
        if self._width == 1:
            # The heads that share a KV head stand in for a sequence of queries, so that it is read once.
            queries = queries.view(self._rows, keys.shape[1], -1, head_dim)
            outputs = F.scaled_dot_product_attention(queries, keys, values, self._mask)
        else:
            queries = queries.view(self._rows, self._width, heads, head_dim).transpose(1, 2)
            outputs = F.scaled_dot_product_attention(
                queries, keys, values, self._mask, is_causal=self._causal, enable_gqa=True
            ).transpose(1, 2)
        return outputs.reshape(-1, heads, head_dim)
