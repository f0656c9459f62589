"""Whether a grammar's masks are quick enough for a step to wait for them."""

from dataclasses import dataclass

SLOW_SECONDS = 0.003
LONGEST_SECONDS = 1.0


@dataclass
class MaskPace:
    """It goes by a running mean, as most grammars have a few costly masks, where they first enter a state."""

    _mean: float = 0.0

    @property
    def is_slow(self) -> bool:
        return self._mean > SLOW_SECONDS

    def note(self, seconds: float) -> str | None:
        """Takes one mask's processor time. Returns why its sample must end, if it must."""
        self._mean += (seconds - self._mean) / 4
        return f"one token's mask took over {LONGEST_SECONDS:g} s" if seconds > LONGEST_SECONDS else None
