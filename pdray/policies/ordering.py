"""The order in which a node's waiting samples start, so that a batch ends soon and nothing starves."""

from dataclasses import dataclass

from pdray.policies.snapshots import states_kept_for_snapshots
from pdray.protocol.geometry import PAGE_TOKENS

MOST_PASSES = 32  # starts in a row that may go to priority, before the oldest of the others has one
OLDEST_FIRST_EVERY = 8  # of the steps that prefill, one in this many ignores priority
_SMALL_GROUP = 64
_SNAPSHOTS_PER_PROMPT = 3

Standing = tuple[int, ...]
"""Orders samples of one priority. The lower starts first, and equals start in order of arrival."""

STARTED: Standing = ()


def standing(*, wave: int, is_probe: bool, longest: int | None) -> Standing:
    """A group's first sample probes its length. `longest` is that of its samples that have ended.

    Until one has, the group is longer than any that began with it, so it goes before all whose length is known.
    """
    if is_probe:
        return wave, 0
    return (wave, 1) if longest is None else (wave, 2, -longest)


def is_worth_sorting(*, group_size: int, length: int, sorted_at: int) -> bool:
    """Samples that start together end in rising order, so a large group would be sorted again for each of them."""
    return group_size <= _SMALL_GROUP or length > 1.25 * sorted_at


@dataclass
class Waves:
    """Cuts a node's arrivals into waves. Samples are reordered only within one.

    A wave is cut when the cache could not keep more prompts from their probes until their other samples start. A round
    of waves is cut when it has been served for long, since newcomers could otherwise pass a short group for ever.
    """

    num_slots: int
    num_pages: int
    num_states: int
    current: int = 0
    _pages: int = 0
    _snapshots: int = 0
    _num_ended: int = 0
    _moves_left: int = 0

    def begins_round(self, *, num_waiting: int, is_move: bool) -> bool:
        """Asked at each arrival. After a yes, newcomers join none of the earlier groups.

        One that moves here is as old as those that it finds. A round takes as many such as it has had newcomers.
        """
        if not num_waiting:
            self._pages = self._snapshots = self._num_ended = 0
            self._moves_left = self.num_slots
        self._moves_left += -1 if is_move else 1
        if self._num_ended < max(self.num_slots, num_waiting) or (is_move and self._moves_left > 0):
            return False
        self._num_ended = self._moves_left = 0
        self._cut()
        return True

    def add_group(self, prompt_tokens: int) -> int:
        """Returns its wave."""
        pages = prompt_tokens // PAGE_TOKENS
        snapshots = _SNAPSHOTS_PER_PROMPT if pages and self.num_states else 0
        spare_states = max(self.num_states - self.num_slots, states_kept_for_snapshots(self.num_states))
        if pages and (self._pages + pages > self.num_pages // 4 or self._snapshots + snapshots > spare_states):
            self._cut()
        self._pages += pages
        self._snapshots += snapshots
        return self.current

    def add_sample(self) -> None:
        self._snapshots += bool(self.num_states)  # the one that it leaves when it ends

    def on_end(self) -> None:
        self._num_ended += 1

    def _cut(self) -> None:
        self.current += 1
        self._pages = self._snapshots = 0
