"""What the GPU benchmarks run on. `REHEARSE=1` shrinks them to a CPU, which checks the code and measures nothing."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from benchmarks import measuring
from benchmarks.measuring import Figures
from pdray.model.kernels.triton_decode import NO_SHARING_VARIABLE

REHEARSAL = os.environ.get("REHEARSE") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"


def scaled(size: int, least: int = 2) -> int:
    return max(least, size // 32) if REHEARSAL else size


@contextlib.contextmanager
def without_shared_prefixes() -> Iterator[None]:
    """Applies to this process, and to an engine that starts its own Ray cluster meanwhile."""
    os.environ[NO_SHARING_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[NO_SHARING_VARIABLE]


def main(description: str, *benchmarks: Callable[[], Figures]) -> None:
    if not REHEARSAL and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device; with REHEARSE=1 it runs shrunk on the CPU")
    device = "none: a rehearsal, whose figures mean nothing" if REHEARSAL else torch.cuda.get_device_name()
    measuring.main(description, {run.__name__: lambda run=run: {"gpu": device} | run() for run in benchmarks})
