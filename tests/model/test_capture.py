"""What surrounds the capture of a CUDA graph."""

import gc
import weakref

import torch

from pdray.model.graphs import CudaCapture
from tests.model.meta_gpu import MetaGpu


def test_no_garbage_is_freed_during_a_capture():
    """A dead runner is a cycle, and freeing its graphs is a call that CUDA refuses then."""
    runs, gpu, freed_while_capturing = [], MetaGpu(), []

    def step():
        runs.append(None)
        if len(runs) == 2:  # the first is the warm-up
            cycle = [torch.nn.Module()]
            cycle.append(cycle)
            weakref.finalize(cycle[0], lambda: freed_while_capturing.append(not gpu.graphs))
            del cycle
            runs.extend([] for _ in range(100 * gc.get_threshold()[0]))

    with gpu.watch():
        CudaCapture()(step)
    gc.collect()
    assert freed_while_capturing == [False]
    assert gc.isenabled()
