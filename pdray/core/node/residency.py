"""Which of its memory a node holds, against what the cluster state asks for."""

from pdray.protocol.cluster import ClusterState
from pdray.protocol.events import MemorySet, SetMemory
from pdray.protocol.sleep import MEMORY, Tags


def memory_at_start(state: ClusterState) -> SetMemory:
    """A node that starts during a wake starts asleep, as that wake may yet fail."""
    return SetMemory(state.released | (state.asleep & MEMORY), state.weights_dropped)


class Residency:
    """A change that fails is tried again under each new cluster state."""

    def __init__(self, released: Tags) -> None:
        self.released: Tags | None = released  # None during a change
        self._tried_under = (0, 0)
        self._error: str | None = None

    def must_change(self, state: ClusterState, *, has_weights: bool) -> bool:
        must_move = self.released != state.released and not self.error_under(state)
        return must_move or (state.weights_dropped and has_weights)

    def begin_change(self, state: ClusterState) -> SetMemory:
        self.released, self._tried_under, self._error = None, state.serial, None
        return SetMemory(state.released, state.weights_dropped, state.open_update)

    def end_change(self, event: MemorySet) -> None:
        self.released, self._error = event.released, event.error

    def error_under(self, state: ClusterState) -> str | None:
        return self._error if self._tried_under == state.serial else None

    def fault(self, state: ClusterState) -> str | None:
        """A wake that fails is undone. Outside one, a node that cannot have its memory is of no use."""
        return self.error_under(state) if self.released and self.released - state.asleep else None
