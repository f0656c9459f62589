"""Measures the GPU's own limits, from which each workload's floor is computed."""

import statistics
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import torch

from benchmarks.gpu_figures import Figure
from benchmarks.gpu_setup import DEVICE, REHEARSAL, main, scaled
from benchmarks.measuring import median_after_warm_up, seconds

_CALLS_PER_SAMPLE = 10


def median_seconds(run: Callable[[], object], samples: int = 11) -> float:
    """The device's time for one call. Calls are queued back to back, so that launching them is not timed."""
    if REHEARSAL:
        return median_after_warm_up(lambda: seconds(run))
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for mark in marks:  # the calls before the first mark are the warm-up
        for _ in range(_CALLS_PER_SAMPLE):
            run()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
    return milliseconds / 1000 / _CALLS_PER_SAMPLE


@cache
def copy_bytes_per_second() -> float:
    """Counts the bytes read and the bytes written."""
    source = torch.zeros(scaled(1 << 30), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source))


@cache
def matmul_flops_per_second() -> float:
    size = scaled(8192)
    left, right, product = torch.randn(3, size, size, dtype=torch.bfloat16, device=DEVICE)
    return 2 * size**3 / median_seconds(lambda: torch.mm(left, right.T, out=product))


def limits() -> Iterator[Figure]:
    yield Figure("Copy bandwidth, which sets the floors", copy_bytes_per_second() / 1e9, "GB/s")
    yield Figure("Matrix rate, which sets the floors", matmul_flops_per_second() / 1e12, "TFLOP/s")


if __name__ == "__main__":
    main(__doc__, limits)
