"""Paged attention in Triton, in tiles that hold all the query heads of one KV head."""

import torch
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.triton_decode import DecodeAttention
from pdray.model.kernels.triton_prefill import PrefillAttention
from pdray.model.kernels.triton_softmax import PagedContexts
from pdray.model.kv_cache import KVCache


class TritonAttention:
    """One step's causal attention.

    Loads are masked to each row's context, so what lies beyond it, in a page or in the table, is never read.
    For decode rows, the launches depend only on how many there are, which lets a CUDA graph hold them.
    """

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._layers = cache.layers
        contexts, decodes = PagedContexts(batch, cache), batch.num_decodes
        self._parts: list[DecodeAttention | PrefillAttention] = []
        if decodes:
            self._parts.append(DecodeAttention(batch, cache, contexts, decodes))
        if decodes < len(batch.counts):
            self._parts.append(PrefillAttention(batch, cache, contexts))

    def __call__(self, queries: Tensor, layer: int) -> Tensor:
        outputs = torch.empty_like(queries)
        for attend in self._parts:
            attend(queries, self._layers[layer], outputs)
        return outputs
