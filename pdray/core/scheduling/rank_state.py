"""The sequences that share one KV pool: all of a node's, or under data-parallel attention one rank's."""

from collections import deque
from typing import Generic

from pdray.core.cache.kv_cache_manager import KVCacheManager, Match
from pdray.core.scheduling.rank_step import RankStep
from pdray.core.scheduling.request_queue import S
from pdray.policies.admission import Admission


class RankState(Generic[S]):
    def __init__(self, cache: KVCacheManager, max_sequences: int) -> None:
        self.cache = cache
        self.running: list[S] = []  # oldest first
        self.steps: deque[RankStep[S]] = deque()  # in flight
        self._admission = Admission(max_sequences)
        self._free_slots = list(reversed(range(max_sequences)))

    @property
    def num_admitted(self) -> int:
        return self._admission.max_sequences - len(self._free_slots)

    @property
    def num_places(self) -> int:
        """For further sequences, pages aside."""
        return self.cache.limit_to_states(len(self._free_slots))

    def has_room(self, sequence: S, match: Match) -> bool:
        return self.num_places > 0 and self._admission.has_room(
            pages_needed=self.cache.pages_needed(sequence, match),
            pages_available=self.cache.pool.num_available,
            num_admitted=self.num_admitted,
            num_growing=self.num_admitted if sequence.request else 0,
        )

    def admit(self, sequence: S, match: Match, *, is_remote: bool) -> None:
        sequence.slot = self._free_slots.pop()
        self.cache.attach(sequence, match, is_remote=is_remote)

    def release(self, sequence: S) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        held = self.cache.detach(sequence)
        if steps := [step for step in self.steps if step.forget(sequence)]:
            steps[-1].hold(held)
        else:
            self.cache.give_back(held)
