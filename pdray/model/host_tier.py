"""Pages of KV that are kept in host memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pdray.model.pinned import pinned_empty

Copies = Sequence[tuple[int, int]]


class HostTier:
    """On a GPU, its copies run on a stream of their own, beside whatever is queued between `start` and `finish`."""

    def __init__(self, pool: Tensor, num_pages: int) -> None:
        """It keeps no hold on `pool`, and so outlasts it."""
        shape = (num_pages, *pool.shape[1:])
        self._pages = pinned_empty(shape, pool.dtype) if pool.is_cuda else pool.new_empty(shape)
        self._stream = torch.cuda.Stream() if pool.is_cuda else None  # type: ignore[no-untyped-call]

    def start(self, pool: Tensor, saves: Copies, loads: Copies) -> None:
        """Saves come first, so a load may fill a page that is being saved."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for sources, destinations in _runs(saves):
                self._pages[destinations].copy_(pool[sources], non_blocking=True)
            for sources, destinations in _runs(loads):
                pool[destinations].copy_(self._pages[sources], non_blocking=True)

    def finish(self) -> None:
        """Makes the work that is queued from now on wait for the copies."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)


def _runs(copies: Copies) -> Iterator[tuple[slice, slice]]:
    """Joins pages that are adjacent on both sides."""
    ordered, first = sorted(copies), 0
    for end, (source, destination) in enumerate(ordered, 1):
        if end == len(ordered) or ordered[end] != (source + 1, destination + 1):
            yield slice(ordered[first][0], source + 1), slice(ordered[first][1], destination + 1)
            first = end
