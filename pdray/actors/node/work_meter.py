"""Shows whether a step that has not ended is still getting on."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil


class WorkMeter:
    """Watches the thread that built it. Any thread may read it, and that never calls into CUDA, which could hang."""

    def __init__(self, num_marks_passed: Callable[[], int]) -> None:
        self._num_marks_passed = num_marks_passed
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._children = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/children")

    def read(self) -> float:
        """A number that changes while the thread computes, or its GPU does, or a compiler that it has started."""
        work = time.clock_gettime(self._clock) + self._num_marks_passed()
        with suppress(OSError, psutil.Error):  # a child may end at any moment
            for child in map(psutil.Process, map(int, self._children.read_text().split())):
                work += sum(sum(each.cpu_times()[:2]) for each in (child, *child.children(recursive=True)))
        return work
