"""Measures the GPU's own limits, from which each workload's floor is computed."""

import json
import statistics
from collections.abc import Callable
from itertools import pairwise

import torch

_CALLS_PER_SAMPLE = 10


def median_seconds(run: Callable[[], object], samples: int = 11) -> float:
    """The device's time for one call. Calls are queued back to back, so that launching them is not timed."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for mark in marks:  # the calls before the first mark are the warm-up
        for _ in range(_CALLS_PER_SAMPLE):
            run()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
    return milliseconds / 1000 / _CALLS_PER_SAMPLE


def copy_bytes_per_second() -> float:
    """Counts the bytes read and the bytes written."""
    source = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source))


def matmul_flops_per_second() -> float:
    size = 8192
    left, right, product = torch.randn(3, size, size, dtype=torch.bfloat16, device="cuda")
    return 2 * size**3 / median_seconds(lambda: torch.mm(left, right.T, out=product))


if __name__ == "__main__":
    limits = {
        "gpu": torch.cuda.get_device_name(),
        "copy_bytes_per_second": copy_bytes_per_second(),
        "matmul_flops_per_second": matmul_flops_per_second(),
    }
    print(json.dumps(limits, indent=2))
