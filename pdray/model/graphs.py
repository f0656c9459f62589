"""Replays steps of few tokens from CUDA graphs, which saves launching each kernel from Python."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.config import RunnerConfig
from pdray.model.upload import upload, upload_into

_MOST_TOKENS = 768  # a longer step keeps the GPU busy for as long as launching its kernels takes

Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records the device work of a function, and returns a function that repeats it."""


class CudaCapture:
    """A `Capture` whose graphs share their working memory, so only one of them may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        # Compiling a kernel or making a stream's cuBLAS workspace must not happen during capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a transfer on another thread would abort the capture.
        with _no_collections(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


@contextmanager
def _no_collections() -> Iterator[None]:
    """One could free an earlier runner's graphs, which aborts a capture (PyTorch 161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def forward_sizes(config: RunnerConfig) -> list[int]:
    """In tokens: close together as far as decodes alone can reach, and then wider apart."""
    decodes = config.max_sampled_rows
    most = max(decodes, min(config.max_step_tokens, _MOST_TOKENS))
    return sorted({*_ladder(decodes), *(size for size in range(64, most, 64) if size > decodes), most})


def head_sizes(max_rows: int) -> list[int]:
    """Half as many, as each is captured in several modes, and its padding costs less."""
    return sorted(_ladder(max_rows)[::-2])


def _ladder(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, most, 128)]
    return [*(size for size in sizes if size < most), most]


class Graphs:
    """A graph for each of some sizes of a function's one input: a table, with a column for each row of its output."""

    def __init__(
        self,
        compute: Callable[[Tensor], Tensor],
        capture: Capture,
        sizes: list[int],
        padding: Integers,
        outputs: Tensor,
    ) -> None:
        """`padding` is the column that fills a table up. `outputs` has rows for the largest size."""
        self._compute, self._sizes, self._padding, self._outputs = compute, sizes, padding, outputs
        self._inputs = {size: upload(padding.repeat(size, 1), outputs.device) for size in sizes}
        self._capture = capture
        self._replays: dict[int, Callable[[], None]] = {}

    def capture_all(self) -> None:
        for size in reversed(self._sizes):
            self._replay_of(size)

    def covers(self, size: int) -> bool:
        return size <= self._sizes[-1]

    def run(self, table: Integers, least_size: int = 0) -> Tensor:
        """The outputs for a table. The next run overwrites them."""
        width = table.shape[1]
        size = self._sizes[bisect_left(self._sizes, max(width, least_size))]
        replay = self._replay_of(size)
        upload_into(self._inputs[size], padded(table, self._padding, size))
        replay()
        return self._outputs[:width]

    def _replay_of(self, size: int) -> Callable[[], None]:
        """A capture runs the function, so it must come while that size's input is still all padding."""
        for each in self._sizes[-1], size:  # the largest first, so that the others fit into the memory that it took
            if each not in self._replays:
                with torch.inference_mode(False):  # so that it is the same within a step as before any
                    self._replays[each] = self._capture(partial(self._step, each))
        return self._replays[size]

    def _step(self, size: int) -> None:
        self._outputs[:size].copy_(self._compute(self._inputs[size]))


def padded(table: Integers, padding: Integers, width: int) -> Integers:
    return np.concatenate([table, padding.repeat(width - table.shape[1], 1)], axis=1)
