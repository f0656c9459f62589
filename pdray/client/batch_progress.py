"""Shows on a terminal how far a slow batch has come."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn

_DELAY = 2.0
_lock = threading.Lock()


@functools.cache
def _bars() -> Progress:
    """One display, with a line for each batch under way."""
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    return Progress(
        "Generating", *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )


@contextlib.contextmanager
def batch_progress(count: int) -> Iterator[Callable[[int], None]]:
    """Yields what to call with each number of samples that have just finished, which may be 0."""
    is_wanted, due, done = count > 1 and sys.stderr.isatty(), time.monotonic() + _DELAY, 0
    bar: TaskID | None = None

    def advance(finished: int) -> None:
        nonlocal bar, done
        done += finished
        if bar is not None:
            _bars().update(bar, completed=done)
        elif is_wanted and time.monotonic() > due:
            with _lock:
                bar = _bars().add_task("", total=count, completed=done)
                _bars().start()

    try:
        yield advance
    finally:
        if bar is not None:
            with _lock:
                _bars().remove_task(bar)
                if not _bars().tasks:
                    _bars().stop()
