"""Times two jobs that take turns at the machine, so that a change in its speed falls on both."""

import contextlib
import itertools
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import psutil

TURN_SECONDS = 1.0  # an engine's longer timers run on while it is stopped, so their work is counted up to twice


class Contender:
    """Runs `serve` in a process, which answers each job that it is sent with its start and end, until it gets None."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
        self._process.start()
        theirs.close()
        self._family: list[psutil.Process] = []
        self._stops: list[tuple[float, float]] = []

    def begin(self, job: object) -> None:
        root = psutil.Process(self._process.pid)
        self._family = [root, *root.children(recursive=True)]
        self.pipe.send(job)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.pipe.send(None)
        self._process.join()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        try:
            _signal(self._family, signal.SIGSTOP)
            began = time.monotonic()
            yield
            self._stops.append((began, time.monotonic()))
        finally:
            _signal(self._family, signal.SIGCONT)

    def seconds_taken(self) -> float:
        began, ended = self.pipe.recv()
        stops, self._stops = self._stops, []
        return ended - began - sum(max(0, min(ended, until) - max(began, since)) for since, until in stops)


def _signal(family: list[psutil.Process], number: int) -> None:
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def race(jobs: dict[Contender, object]) -> dict[Contender, float]:
    """The seconds that each of two contenders needs for its job, leaving out the other's turns."""
    for number in signal.SIGTERM, signal.SIGHUP:  # unwind, so that nothing is left stopped
        signal.signal(number, signal.default_int_handler)
    for contender, job in jobs.items():
        contender.begin(job)
    for running, waiting in itertools.cycle(itertools.permutations(jobs)):
        with waiting.stopped():
            if running.pipe.poll(TURN_SECONDS):
                break
    return {contender: contender.seconds_taken() for contender in jobs}
