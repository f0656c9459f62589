"""The KV pool, as addressed through each slot's page table."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Integers, padding_table
from pdray.model.config import RunnerConfig
from pdray.model.upload import upload
from pdray.protocol.geometry import DTYPE_BYTES, PAGE_TOKENS, PoolGeometry, pages_for
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import PageGrant, RouteRead, StepPlan


def page_shape(config: RunnerConfig) -> tuple[int, ...]:
    """[KV head, layer, key or value, token, dimension], with further layers to hold the tokens' expert routes."""
    spec = config.spec
    route_bytes = len(spec.expert_layers) * spec.experts_per_token * _route_dtype(spec).itemsize
    route_layers = -(-route_bytes // (2 * spec.head_dim * DTYPE_BYTES[config.dtype]))
    return (
        len(config.shard.kv_heads(spec.num_kv_heads)),
        spec.num_attention_layers + route_layers,
        2,
        PAGE_TOKENS,
        spec.head_dim,
    )


def _route_dtype(spec: ModelSpec) -> torch.dtype:
    return torch.uint8 if spec.num_experts <= 256 else torch.int16


class KVCache:
    """`pool` is pages of `page_shape`, and `layers` are views of it. Any recurrent `states` follow it in `memory`.

    Every KV head has a copy of the routes, so they go wherever a page goes, or any one head of it.
    """

    def __init__(self, config: RunnerConfig, geometry: PoolGeometry) -> None:
        spec = config.spec
        shape = (geometry.total_pages, *page_shape(config))
        pool_bytes = math.prod(shape) * DTYPE_BYTES[config.dtype]
        state_bytes = geometry.total_bytes - geometry.state_offset
        self.memory = torch.empty(pool_bytes + state_bytes, dtype=torch.uint8, device=config.device)
        self.pool = self.memory[:pool_bytes].view(getattr(torch, config.dtype)).view(shape)
        self.states: Tensor | None = None  # [state, key head, delta layer, cell]
        self.padding_state: int | None = None
        if geometry.num_states:
            cells = self.memory[pool_bytes:].view(torch.float32)
            self.states, self.padding_state = cells.view(-1, *spec.state_shape(config.shard)), geometry.padding_state
        self.layers = self.pool.unbind(2)[: spec.num_attention_layers]
        if spec.expert_layers:
            route_shape = (PAGE_TOKENS, len(spec.expert_layers), spec.experts_per_token)
            cells = self.pool[:, :, spec.num_attention_layers :].flatten(2).view(_route_dtype(spec))
            routes = cells[:, :, : math.prod(route_shape)].view(*shape[:2], *route_shape)
            self._routes = routes.transpose(1, 2)  # [page, token, KV head, expert layer, choice]
        self.group_size = spec.num_heads // config.shard.tensor_ranks // shape[1]  # query heads that read each KV head
        self.padding_page = geometry.padding_page
        self.padding_slot = config.max_sequences
        table_shape = (config.max_sequences + 1, pages_for(config.context_length))
        self.page_table = torch.full(table_shape, self.padding_page, dtype=torch.int64, device=config.device)
        self.idle_grant = self.grant_table([PageGrant(self.padding_slot, 0, [self.padding_page])])  # changes nothing
        self.padding_token = padding_table(self.padding_slot, self.padding_state)
        self.clear_padding()

    def clear_padding(self) -> None:
        self.pool[self.padding_page :].zero_()
        if self.states is not None:
            self.states[self.padding_state].zero_()

    def grant(self, grants: Sequence[PageGrant]) -> None:
        if grants:
            self.write_grants(upload(self.grant_table(grants), self.pool.device))

    def grant_table(self, grants: Sequence[PageGrant]) -> Integers:
        """A column for each page: its cell of the page table, and itself."""
        width = self.page_table.shape[1]
        # A scatter that names a cell twice has no defined winner.
        cells = {
            cell: page for grant in grants for cell, page in enumerate(grant.pages, grant.slot * width + grant.first)
        }
        return np.array([list(cells), list(cells.values())], np.int64)

    def write_grants(self, table: Tensor) -> None:
        cells, pages = table
        self.page_table.view(-1)[cells] = pages

    def fork(self, plan: StepPlan) -> None:
        for source, pairs in groupby(sorted(plan.forks), key=itemgetter(0)):
            destinations = upload(np.array([destination for _, destination in pairs]), self.pool.device)
            self.pool[destinations] = self.pool[source].clone()
        if self.states is not None:
            for source, destination in plan.state_forks:
                self.states[destination].copy_(self.states[source])

    def store_routes(self, pages: Tensor, offsets: Tensor, expert_ids: Tensor) -> None:
        """`expert_ids` is [token, expert layer, choice]."""
        self._routes[pages, offsets] = expert_ids.to(self._routes.dtype)[:, None]

    def read_routes(self, reads: Sequence[RouteRead]) -> tuple[Tensor, ...]:
        """For each read, [position, expert layer, choice] in a host tensor that is being filled."""
        if not reads:
            return ()
        lengths = [read.end - read.start for read in reads]
        positions = np.concatenate([np.arange(read.start, read.end) for read in reads])
        cells = np.stack([np.repeat([read.slot for read in reads], lengths), *np.divmod(positions, PAGE_TOKENS)])
        slots, columns, offsets = upload(cells, self.pool.device).unbind()
        routes = self._routes[:, :, 0][self.page_table[slots, columns], offsets]
        return torch.split(routes.to("cpu", non_blocking=True), lengths)
