"""Which samples' masks are quick enough, alone and together, for a step to wait for them."""

from collections.abc import Collection
from dataclasses import dataclass

SLOW_SECONDS = 0.003
STEP_SECONDS = 0.005  # for each thread that makes a step's masks
LONGEST_SECONDS = 1.0


@dataclass
class MaskPace:
    """It goes by a running mean, as most grammars have a few costly masks, where they first enter a state."""

    expected: float = 0.0  # of the next mask; it rises at once, so that steps pass their budget only briefly
    has_room: bool = True
    _mean: float = 0.0

    @property
    def is_slow(self) -> bool:
        return self._mean > SLOW_SECONDS or not self.has_room

    def note(self, seconds: float) -> None:
        """Takes one mask's processor time."""
        self._mean += (seconds - self._mean) / 4
        self.expected = max(seconds, self._mean)


def share_step(paces: Collection[MaskPace], threads: int) -> None:
    """Gives a step's budget to the cheapest masks. One that has no room must be half as costly to displace another."""
    left = STEP_SECONDS * threads
    for pace in sorted(paces, key=lambda pace: pace.expected * (1 if pace.has_room else 2)):
        pace.has_room = pace.expected <= left
        if not pace.is_slow:
            left -= pace.expected
