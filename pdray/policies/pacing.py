"""How often a gateway writes to its streams."""

from dataclasses import dataclass


@dataclass
class WritePace:
    """A write to a socket costs several times what an event does, so a busy gateway lets events gather.

    Below the rate, a stream's rest is over before its next token comes, and delays nothing.
    """

    writes_per_second: float = 2000
    longest_rest: float = 0.15
    _booked_until: float = 0.0

    def rest_after_write(self, now: float) -> float:
        rest = min(max(0.0, self._booked_until - now), self.longest_rest)
        self._booked_until = now + rest + 1 / self.writes_per_second
        return rest
