"""Shows that a launch is under way."""

import logging
import sys
import threading
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

_LONG_WAIT = 10.0


class LaunchProgress:
    """A bar on a terminal. Elsewhere, one line in the log for each stage that takes long."""

    def __init__(self) -> None:
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,  # a library that is imported meanwhile would keep the stand-in
        )
        self._task = self._bar.add_task("", total=None)
        self._on_terminal = sys.stderr.isatty()
        self._notice: threading.Timer | None = None

    def __enter__(self) -> Self:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal:
            self._bar.stop()
        if self._notice:
            self._notice.cancel()

    def begin(self, stage: str) -> None:
        self._bar.update(self._task, description=stage[0].upper() + stage[1:], refresh=True)
        if self._notice:
            self._notice.cancel()
        if not self._on_terminal:
            self._notice = threading.Timer(_LONG_WAIT, logger.warning, ["the launch is still %s", stage])
            self._notice.start()

    def set_fraction(self, fraction: float) -> None:
        self._bar.update(self._task, total=1.01, completed=fraction)  # at its total, the clock would stop

    def say(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)
