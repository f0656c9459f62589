"""The promises of aborts: they reach every sample that was made before them, and none that was made after."""

from dataclasses import dataclass
from math import inf

from pdray.protocol.aborts import BY_A_PAUSE, ON_REQUEST
from pdray.protocol.cluster import ClusterState
from pdray.sim.clock import Clock, Process


@dataclass
class AuditedAbort:
    rid: str | None
    message: str
    logged_at: float = inf
    returned_at: float = inf
    logged_by: Process | None = None  # if it is lost with that controller


class AbortAudit:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._aborts: list[AuditedAbort] = []
        self._state = ClusterState()

    def on_call(self, rid: str | None) -> AuditedAbort:
        self._aborts.append(AuditedAbort(rid, ON_REQUEST))
        return self._aborts[-1]

    def on_state(self, state: ClusterState) -> None:
        previous, self._state = self._state, state
        # One pause may end and the next begin between two states, and then only the mark tells.
        if state.gate == "abort" != previous.gate or state.last_abort_pause != previous.last_abort_pause:
            self._aborts.append(AuditedAbort(None, BY_A_PAUSE, self._clock.now))

    def on_pause_returned(self) -> None:
        for abort in self._aborts:
            if abort.message == BY_A_PAUSE:
                abort.returned_at = min(abort.returned_at, self._clock.now)

    def check_reason(self, rid: str, made_at: float, message: str | None) -> None:
        if message in (ON_REQUEST, BY_A_PAUSE):
            times = [each.returned_at for each in self._aborts if each.rid in (None, rid) and each.message == message]
            assert max(times, default=-inf) >= made_at, f"{rid} was made after every such call, and yet {message}"

    def check_survivor(self, rid: str, announced_at: float, heard_at: float) -> None:
        """For a sample that goes on, though its client has acted on all that the controller knew at `heard_at`."""
        for abort in self._aborts:
            is_kept = abort.logged_by is None or abort.logged_by.alive
            is_due = abort.rid in (None, rid) and announced_at < abort.logged_at < heard_at
            assert not (is_due and is_kept), f"{rid} goes on, though it should have been {abort.message}"
