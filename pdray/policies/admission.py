"""When a waiting sequence may start."""

from dataclasses import dataclass

_LEAST_LOOK_UP_TOKENS = 512  # stands for the work that does not grow with a sequence's length


@dataclass(frozen=True)
class Admission:
    max_sequences: int

    def has_room(self, *, pages_needed: int, pages_available: int, num_admitted: int, num_growing: int) -> bool:
        """Leaves each growing sequence one spare page, or it would preempt the newcomer at once."""
        return num_admitted < self.max_sequences and pages_needed + num_growing <= pages_available

    @staticmethod
    def waits_for_prefix(*, coming: int, missing: int) -> bool:
        """Whether to wait for the part of a prefix that another sequence is making. A sliver is not worth its delay."""
        return coming > 0 and 4 * coming >= missing


@dataclass
class LookUpBudget:
    """Bounds a turn's work on waiting sequences, so that steps go on while a deep queue of long prompts moves."""

    tokens_per_turn: int
    ran_out: bool = False  # in this turn, so the next should follow at once
    _spent: int = 0

    def begin_turn(self) -> None:
        self._spent, self.ran_out = 0, False

    def spend(self, num_tokens: int) -> bool:
        """Whether a sequence may be looked up in the prefix cache. A turn's first always may, whatever its length."""
        self.ran_out = self._spent >= self.tokens_per_turn
        self._spent += max(num_tokens, _LEAST_LOOK_UP_TOKENS)
        return not self.ran_out
