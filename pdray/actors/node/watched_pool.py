"""A pool of threads that gives up on a native call that does not return, since nothing can interrupt one."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_TICK = 0.1
_PATIENCE = 10  # times its limit, for a call that uses no processor time


class Abandoned(BaseException):
    """Ends the thread of a call that came back after it was given up."""


class _Call(NamedTuple):
    seconds: float
    give_up: Callable[[], None]
    began: float  # on its thread's clock
    began_tick: int


class _Worker(threading.Thread):
    job: Future[Any]
    clock: int


class WatchedPool:
    """Its threads start with the first job, and never keep the process from ending."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._calls: dict[_Worker, _Call] = {}  # whoever removes one, its thread or the watcher, decides its fate
        self._lock, self._unstarted = threading.Lock(), threading.Lock()
        self._ticks = 0  # unlike a clock, they stand still while the process is stopped

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._watch, name=f"{self._name}-watch", daemon=True).start()
        job = Future[T]()
        self._jobs.put((job, partial(function, *arguments)))
        return job

    def limited(self, call: Callable[[], T], seconds: float, give_up: Callable[[], None]) -> tuple[T, float]:
        """For a job to call. Returns the result and its processor time.

        Past that much processor time, another thread calls `give_up`, and then the job fails with `TimeoutError`.
        """
        worker, began = threading.current_thread(), time.thread_time()
        assert isinstance(worker, _Worker)
        self._calls[worker] = _Call(seconds, give_up, began, self._ticks)
        try:
            return call(), time.thread_time() - began
        finally:
            with self._lock:
                if self._calls.pop(worker, None) is None:
                    raise Abandoned

    def _add_worker(self) -> None:
        _Worker(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        worker = threading.current_thread()
        assert isinstance(worker, _Worker)
        worker.clock = time.pthread_getcpuclockid(threading.get_ident())
        while True:
            worker.job, work = self._jobs.get()
            if worker.job.set_running_or_notify_cancel():
                try:
                    worker.job.set_result(work())
                except Abandoned:
                    return
                except BaseException as error:  # as Rust's panics are
                    worker.job.set_exception(error)

    def _watch(self) -> None:
        for _ in range(self._size):
            self._add_worker()
        while True:
            time.sleep(_TICK)
            self._ticks += 1
            with self._lock:
                for worker, call in self._calls.copy().items():
                    if self._is_late(worker, call):
                        self._abandon(worker)

    def _abandon(self, worker: _Worker) -> None:
        assert worker.native_id is not None
        call = self._calls.pop(worker)
        with contextlib.suppress(OSError):  # it may spin for good
            os.setpriority(os.PRIO_PROCESS, worker.native_id, 19)
        call.give_up()
        worker.job.set_exception(TimeoutError(f"it took over {call.seconds:g} s"))
        self._add_worker()

    def _is_late(self, worker: _Worker, call: _Call) -> bool:
        waited = (self._ticks - call.began_tick) * _TICK
        return time.clock_gettime(worker.clock) - call.began > call.seconds or waited > _PATIENCE * call.seconds
