"""Closes and opens the gate that stands before every node's work."""

from typing import Any

from pdray.core.controller.abort_history import AbortHistory
from pdray.core.controller.barrier import Barrier
from pdray.core.controller.context import ControllerContext
from pdray.core.controller.operation import Operation, Steps
from pdray.protocol.aborts import BY_A_PAUSE
from pdray.protocol.cluster import DRAIN_TIMEOUT, PAUSE_MODES, PauseMode
from pdray.protocol.errors import PdrayError


class PauseGate:
    """A caller's pause, a sleep and dropped weights each hold it shut, so they may end in any order."""

    def __init__(self, context: ControllerContext, barrier: Barrier, aborts: AbortHistory) -> None:
        self.wanted: dict[Operation[Any], PauseMode] = {}  # by the queued calls that will close it
        self._context, self._barrier, self._aborts = context, barrier, aborts

    def close(self, mode: PauseMode, drain_timeout: float) -> Steps[None]:
        """Returns when the cluster is quiet. A gate that is shut already keeps the stronger mode."""
        state = self._context.state
        before = state.gate
        try:
            if before not in PAUSE_MODES and mode == "drain":
                self._context.publish(gate="draining")
                yield from self._barrier.until(
                    lambda record: record.status.drained or self._escalation() != "drain", "drain", drain_timeout
                )
                mode = self._escalation()
            gate = max(mode, before, key=PAUSE_MODES.index) if before in PAUSE_MODES else mode
            if mode == "abort" and not (before == "abort" and state.caller_paused):
                self._context.publish(gate=gate, last_abort_pause=self._aborts.add(None, BY_A_PAUSE))
            else:
                self._context.publish(gate=gate)
            yield from self._barrier.until_quiet()
        except PdrayError:
            self._context.publish(gate=before)
            raise

    def reopen(self) -> None:
        if not self._context.state.holds_gate:
            self._context.publish(gate="open")

    def while_closed(self, mode: PauseMode, steps: Steps[None], *, escalate: bool) -> Steps[None]:
        """Runs `steps` on a quiet cluster. It lifts a pause of its own making, never a caller's."""
        if self._context.state.holds_gate and not escalate:
            self._context.publish()
            yield from self._barrier.until_quiet()
        else:
            yield from self.close(mode, DRAIN_TIMEOUT)
        try:
            yield from steps
        finally:
            self.reopen()
        yield from self._barrier.until_confirmed("continue")

    def _escalation(self) -> PauseMode:
        """The strongest pause that has been asked for. It cuts a drain short."""
        modes: list[PauseMode] = ["drain", *self.wanted.values()]
        return max(modes, key=PAUSE_MODES.index)
