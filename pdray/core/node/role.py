"""What a node's loop asks of the role that it plays."""

from typing import NamedTuple, Protocol

from pdray.protocol.cluster import Counters, NodeId, PauseMode
from pdray.protocol.events import Event, Step


class Paused(NamedTuple):
    """The gate has closed, and the last step has ended."""

    mode: PauseMode


class Activity(NamedTuple):
    """What a role is doing, as far as health and the pause barrier depend on it."""

    num_admitted: int  # what a drain waits for
    waits_for_peer: bool
    has_writes: bool  # KV may be on its way that only this node answers for
    open_handoffs: int
    stuck_writers: frozenset[NodeId] = frozenset()
    has_links: bool = False


class NodeRole(Protocol):
    def handle(self, event: Event | Paused) -> None:
        """Takes in what has happened, and starts nothing."""

    def supervise(self) -> None:
        """Acts on deadlines and deaths. A pause does not stop this."""

    def advance_queues(self) -> None:
        """Starts the waiting work that has room. Called only while the gate is open."""

    def plan_step(self) -> Step | None:
        """Called only while the gate is open."""

    def activity(self) -> Activity: ...

    def counters(self) -> Counters:
        """Those that the role keeps. The node adds those of its scheduler and caches."""
