"""Pages of KV, and recurrent states, that are kept in host memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pdray.model.kv_cache import KVCache
from pdray.model.pinned import pinned_empty
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.plan import StepPlan

Copies = Sequence[tuple[int, int]]


class HostTier:
    """On a GPU, its copies run on a stream of their own, beside whatever is queued between `start` and `finish`."""

    def __init__(self, cache: KVCache, geometry: PoolGeometry) -> None:
        """It keeps no hold on `cache`, and so outlasts it."""
        self._pages = _on_host(cache.pool, geometry.num_host_pages)
        if cache.states is not None:
            self._states = _on_host(cache.states, geometry.num_host_states)
        self._stream = torch.cuda.Stream() if cache.pool.is_cuda else None  # type: ignore[no-untyped-call]

    def start(self, cache: KVCache, plan: StepPlan) -> None:
        """Saves come first, so a load may fill a page that is being saved."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            _copy(cache.pool, self._pages, plan.saves)
            _copy(self._pages, cache.pool, plan.loads)
            if cache.states is not None:
                _copy(cache.states, self._states, plan.state_saves)
                _copy(self._states, cache.states, plan.state_loads)

    def finish(self) -> None:
        """Makes the work that is queued from now on wait for the copies."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)


def _on_host(pool: Tensor, count: int) -> Tensor:
    shape = (count, *pool.shape[1:])
    return pinned_empty(shape, pool.dtype) if pool.is_cuda else pool.new_empty(shape)


def _copy(source: Tensor, destination: Tensor, copies: Copies) -> None:
    for read, written in _runs(copies):
        destination[written].copy_(source[read], non_blocking=True)


def _runs(copies: Copies) -> Iterator[tuple[slice, slice]]:
    """Joins pages that are adjacent on both sides."""
    ordered, first = sorted(copies), 0
    for end, (source, destination) in enumerate(ordered, 1):
        if end == len(ordered) or ordered[end] != (source + 1, destination + 1):
            yield slice(ordered[first][0], source + 1), slice(ordered[first][1], destination + 1)
            first = end
