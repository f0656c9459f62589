"""The KV pool, as addressed through each slot's page table."""

from collections.abc import Sequence

import numpy as np
import torch

from pdray.model.config import RunnerConfig
from pdray.model.upload import upload
from pdray.protocol.geometry import PAGE_TOKENS, PoolGeometry, pages_for
from pdray.protocol.plan import PageGrant


class KVCache:
    """`pool` is [page, KV head, layer, key or value, token, dimension], and `layers` are views of it."""

    def __init__(self, config: RunnerConfig, geometry: PoolGeometry) -> None:
        spec = config.spec
        shape = (geometry.total_pages, spec.num_kv_heads, spec.num_layers, 2, PAGE_TOKENS, spec.head_dim)
        self.pool = torch.empty(shape, dtype=getattr(torch, config.dtype), device=config.device)
        self.pool[geometry.padding_page :].zero_()
        self.layers = self.pool.unbind(2)
        self.group_size = spec.num_heads // spec.num_kv_heads  # query heads that read each KV head
        self.padding_page = geometry.padding_page
        self.padding_slot = config.max_sequences
        table_shape = (config.max_sequences + 1, pages_for(config.context_length))
        self.page_table = torch.full(table_shape, self.padding_page, dtype=torch.int64, device=config.device)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        # A scatter that names a cell twice has no defined winner.
        cells = {(grant.slot, column): page for grant in grants for column, page in enumerate(grant.pages, grant.first)}
        if cells:
            updates = np.array([(*cell, page) for cell, page in cells.items()])
            slots, columns, pages = upload(updates, self.pool.device).unbind(1)
            self.page_table[slots, columns] = pages

    def fork(self, copies: Sequence[tuple[int, int]]) -> None:
        if copies:
            sources, destinations = upload(np.array(copies), self.pool.device).unbind(1)
            self.pool.index_copy_(0, destinations, self.pool.index_select(0, sources))
