"""When a waiting sequence may start."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Admission:
    max_sequences: int

    def has_room(self, *, pages_needed: int, pages_available: int, num_admitted: int, num_growing: int) -> bool:
        """Leaves each growing sequence one spare page, or it would preempt the newcomer at once."""
        return num_admitted < self.max_sequences and pages_needed + num_growing <= pages_available

    @staticmethod
    def waits_for_prefix(*, pages_coming: int, pages_missing: int) -> bool:
        """Whether to wait for pages that another sequence is making. A sliver is not worth its delay."""
        return pages_coming > 0 and 4 * pages_coming >= pages_missing
