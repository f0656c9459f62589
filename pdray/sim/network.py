"""Carries messages between processes, as Ray does."""

from collections.abc import Callable
from random import Random

from pdray.sim.clock import Action, Clock, Process
from pdray.sim.setup import Setup

_RETRY_SECONDS = 0.25


class Network:
    def __init__(self, clock: Clock, random: Random, setup: Setup) -> None:
        self._clock, self._random, self._setup = clock, random, setup
        self.cut_off: set[Process] = set()  # those whose mail a cut has ever held up
        self._cuts: set[frozenset[str]] = set()
        self._last_arrival: dict[tuple[Process, Process], float] = {}

    def cut(self, one: str, other: str) -> Callable[[], None]:
        """Holds up what two nodes send each other, until the function that it returns is called."""
        self._cuts.add(link := frozenset((one, other)))
        return lambda: self._cuts.discard(link)

    def is_cut(self, one: Process, other: Process) -> bool:
        return bool(self._cuts) and frozenset((one.name, other.name)) in self._cuts

    def send(self, sender: Process, receiver: Process, deliver: Action) -> None:
        """In any order, and at least once if the sender lives."""

        def arrive() -> None:
            if not sender.alive and self._random.random() < 0.5:
                return
            if self.is_cut(sender, receiver):
                self.cut_off |= {sender, receiver}
                receiver.after(_RETRY_SECONDS, arrive)
            else:
                deliver()

        for _ in range(self.num_copies()):
            receiver.after(self.delay(), arrive)

    def send_in_order(self, sender: Process, receiver: Process, deliver: Action) -> None:
        arrival = max(self._clock.now + self.delay(), self._last_arrival.get((sender, receiver), 0.0))
        self._last_arrival[sender, receiver] = arrival
        self._clock.schedule(arrival, receiver, deliver)

    def num_copies(self) -> int:
        return 1 + (self._random.random() < self._setup.duplication)

    def delay(self) -> float:
        draw = self._random.random
        return 0.001 + 0.002 * draw() + (self._setup.longest_delay * draw() if draw() < 0.1 else 0.0)
