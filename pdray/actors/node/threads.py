"""The threads on which actors do their work."""

import asyncio
import ctypes
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pdray.protocol.errors import PdrayError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h


def tune_for_torch(gpu: str | None = None) -> None:
    """Takes effect only before torch is imported."""
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")  # idle threads spin for under 1 ms, not 8, before they sleep
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # attention reads all over the pool, and misses the TLB
    # Otherwise each layer's activations go back to the kernel, and faulting them in again is a sixth of a prefill.
    for option, mebibytes in (_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 64), (_M_MMAP_THRESHOLD, 32):
        ctypes.CDLL(None).mallopt(option, mebibytes << 20)


async def on_new_thread(function: Callable[..., T], *arguments: Any) -> T:
    # A thread that has used torch keeps an OpenMP team, which slows the loop's team for as long as it lives.
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)
    finally:
        executor.shutdown(wait=False)


def describe_failure(node: str, error: Exception) -> str:
    """Why a loop has ended, for the controller. An error that we did not foresee is also logged."""
    if isinstance(error, PdrayError):
        return str(error)
    logger.error("node=%s: its loop failed", node, exc_info=error)
    return f"{type(error).__name__}: {error}"
