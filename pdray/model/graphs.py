"""Replays decode-only steps from CUDA graphs, which saves launching each kernel from Python."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Batch, Integers, padding_table
from pdray.model.upload import upload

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
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


def graph_sizes(max_rows: int) -> list[int]:
    ladder = [1, 2, 4, *range(8, 128, 8), *range(128, 512, 16), *range(512, max_rows, 128)]
    return [*(size for size in ladder if size < max_rows), max_rows]


class DecodeGraphs:
    """A graph for each of some batch sizes. Spare rows belong to a slot that has only the padding page."""

    def __init__(
        self, forward: Callable[[Batch], Tensor], capture: Capture, outputs: Tensor, padding_slot: int
    ) -> None:
        """`outputs` is [row, hidden size], with as many rows as a step can have."""
        self._forward = forward
        self._outputs = outputs
        self._padding = padding_table(padding_slot)
        self._sizes = graph_sizes(len(outputs))
        self._inputs = {size: upload(self._padding.repeat(size, 1), outputs.device) for size in self._sizes}
        # Largest first, so that the others fit into the memory that it took.
        self._replays = {size: capture(partial(self._step, size)) for size in reversed(self._sizes)}

    def covers(self, num_rows: int) -> bool:
        return num_rows <= self._sizes[-1]

    def run(self, table: Integers, most_rows: int) -> Tensor:
        """The hidden states for a token table, from the graph that fits `most_rows`. The next run overwrites them."""
        rows = table.shape[1]
        size = self._sizes[bisect_left(self._sizes, most_rows)]
        padded = np.concatenate([table, self._padding.repeat(size - rows, 1)], axis=1)
        self._inputs[size].copy_(upload(padded, self._outputs.device))
        self._replays[size]()
        return self._outputs[:rows]

    def _step(self, size: int) -> None:
        batch = Batch.from_table(self._inputs[size], np.ones(size, np.int64))
        self._outputs[:size].copy_(self._forward(batch))
