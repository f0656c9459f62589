"""Virtual time, in which processes can be stopped or killed between any two actions."""

import heapq
import itertools
from collections.abc import Callable, Iterator

Action = Callable[[], object]
Script = Iterator[float]
"""Code that yields the seconds for which it sleeps."""


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Process, Action]] = []
        self._order = itertools.count()

    def schedule(self, time: float, process: "Process", action: Action) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), process, action))

    def run(self, seconds: float, until: Callable[[], object]) -> bool:
        """Returns whether the condition came true in time."""
        deadline = self.now + seconds
        while not until():
            if not self._agenda or self._agenda[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, process, action = heapq.heappop(self._agenda)
            process.run(action)
        return True


class Process:
    """What falls due while it is stopped runs when it is resumed. What falls due after its death never runs."""

    def __init__(self, clock: Clock, name: str) -> None:
        self.name = name
        self.alive, self.stopped = True, False
        self._clock = clock
        self._overdue: list[Action] = []

    def run(self, action: Action) -> None:
        if self.stopped:
            self._overdue.append(action)
        elif self.alive:
            action()

    def after(self, seconds: float, action: Action) -> None:
        self._clock.schedule(self._clock.now + seconds, self, action)

    def spawn(self, script: Script) -> None:
        def proceed() -> None:
            if (seconds := next(script, None)) is not None:
                self.after(seconds, proceed)

        self.run(proceed)

    def stop(self) -> None:
        self.stopped = self.alive

    def resume(self) -> None:
        overdue, self._overdue, self.stopped = self._overdue, [], False
        for action in overdue:
            self.run(action)

    def kill(self) -> None:
        self.alive, self.stopped, self._overdue = False, False, []
