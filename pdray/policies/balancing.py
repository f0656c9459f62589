"""When samples move from one decode node to another."""

from dataclasses import dataclass
from typing import NamedTuple

MOST_MOVES = 3  # of one sample, which could otherwise bounce between nodes that have no pages for it
_MUCH_LONGER = 1.25
_PREFILL_GAIN = 4  # prompt tokens that are computed in the time that a full batch spends on one output token
_LEAST_LENGTH = 16  # assumed of samples that have only begun
_TURN_AFFINITY = 16  # the queue that a conversation bears for its KV, as in routing


class Fill(NamedTuple):
    load: int
    capacity: int

    @property
    def surplus(self) -> int:
        """The samples that wait, or less than 0 for the room that is left."""
        return self.load - self.capacity

    @property
    def reserve(self) -> int:
        """A queue this long keeps every slot busy while more samples are fetched."""
        return max(2, self.capacity // 8)

    @property
    def level(self) -> int:
        """Each client hears when this changes."""
        return (2 * self.load >= self.capacity) + (self.surplus >= 0) + (self.surplus >= self.reserve)


@dataclass(frozen=True)
class MovePolicy:
    least_gap: int = 8  # in running samples, for a step to be much shorter after a move
    long_run: int = 512  # steps in which reading a sample's KV costs as much as computing it again

    @staticmethod
    def count_waiting(source: Fill, target: Fill) -> int:
        """They move late and a few at a time, so each node gets work at the rate at which it finishes it."""
        if target.surplus >= target.reserve:
            return 0
        # Free slots are filled first, here and on every other node.
        wanted = -target.surplus if target.surplus < 0 else 2 * target.reserve - target.surplus
        return max(0, min(source.surplus, (source.surplus - target.surplus) // 2, wanted))

    @staticmethod
    def longer_than(source_next: float | None, target_next: float | None) -> float | None:
        """The length above which the source's samples should pass the target's, as they would in one queue."""
        if source_next is None or target_next is None or source_next <= _MUCH_LONGER * target_next:
            return None
        return _MUCH_LONGER * target_next

    def count_running(self, source: Fill, target: Fill) -> int:
        if source.surplus > 0 or source.load < 2 * target.load + self.least_gap:
            return 0
        return max(0, min((source.load - target.load) // 2, -target.surplus))


def pays_to_move_waiting(*, cached_tokens: int, is_turn: bool, num_waiting: int, typical_length: int) -> bool:
    """Whether computing its cached prefix again takes less time than the queue that it leaves."""
    if is_turn and num_waiting <= _TURN_AFFINITY:
        return False
    return cached_tokens <= _PREFILL_GAIN * num_waiting * max(typical_length, _LEAST_LENGTH)


def pays_to_move_ahead(*, cached_tokens: int, is_turn: bool, length: int, longer_than: float) -> bool:
    """The target has other work, so a second prefill must cost less than the sample's own tokens."""
    return not is_turn and length > longer_than and cached_tokens <= _PREFILL_GAIN * length


def pays_to_move_running(*, num_tokens: int, num_output_tokens: int, longest_sibling: int, long_run: int) -> bool:
    """Lengths are heavy-tailed, so a sample is expected to run at least as long again as it has."""
    return max(num_output_tokens, longest_sibling - num_output_tokens) >= min(num_tokens, long_run)
