"""When a node counts as stalled, and when a probe may send a request."""

from dataclasses import dataclass

LONGEST_STEP = 600.0


@dataclass
class StallDetector:
    """Watches a loop from outside. It turns even when idle or paused, so only a step excuses it from turning."""

    limit: float
    _turns: int = -1
    _work: float = 0.0
    _since_turn: float = 0.0
    _since_work: float = 0.0

    def is_stalled(self, *, elapsed: float, turns: int, in_step: bool, work: float) -> bool:
        """`work` is any number that changes while a step gets on."""
        elapsed = min(elapsed, 2.0)  # a watcher that was itself held up has seen nothing
        turned, computed = turns != self._turns, in_step and work != self._work
        self._turns, self._work = turns, work
        self._since_turn = 0.0 if turned else self._since_turn + elapsed
        self._since_work = 0.0 if turned or computed else self._since_work + elapsed
        return self._since_work > self.limit or self._since_turn > LONGEST_STEP


def has_runnable_work(*, gate_is_open: bool, num_admitted: int, waits_for_peer: bool) -> bool:
    """Work that needs only this node to move. Waits for a peer have their own deadlines."""
    return gate_is_open and num_admitted > 0 and not waits_for_peer


def probe_may_generate(*, gate_is_open: bool, load: int) -> bool:
    """A probe behind a backlog or a pause would measure only the wait, so there progress answers instead."""
    return gate_is_open and load == 0
