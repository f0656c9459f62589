"""What the GPU benchmarks run on. `REHEARSE=1` shrinks them to a CPU, which checks the code and measures nothing."""

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator

import torch

from benchmarks.gpu_figures import Figure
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


def main(description: str, *benchmarks: Callable[[], Iterable[Figure]]) -> None:
    """Runs those that the command line names, or all, and prints each figure as a line of JSON once it has it."""
    named = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(named)}")
    names = parser.parse_args().names or list(named)
    if unknown := set(names) - set(named):
        parser.error(f"there is no benchmark named {unknown.pop()!r}")
    if not REHEARSAL and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device; with REHEARSE=1 it runs shrunk on the CPU")
    print("A rehearsal: these are not GPU figures" if REHEARSAL else torch.cuda.get_device_name(), flush=True)
    for name in names:
        for figure in named[name]():
            print(json.dumps(figure._asdict()), flush=True)
