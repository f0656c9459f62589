"""A client's record of each request, and of where it is."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from pdray.protocol.cluster import NodeId
from pdray.protocol.requests import Request, RequestKey

T = TypeVar("T")


class Placement(NamedTuple):
    node: NodeId
    key: RequestKey


@dataclass(eq=False)
class Ticket(Generic[T]):
    owner: T
    request: Request
    submitted_at: float
    priority: int  # in the backlog, which may promote it
    delivered: list[int] = field(default_factory=list)
    delivered_epoch: int = 0  # of the weights that made the last of those
    placement: Placement | None = None
    is_moving: bool = False  # one node has released it, and the next has yet to answer
    origin: Placement | None = None  # meanwhile its place on the first, unless that has been lost
    refused_by: set[NodeId] = field(default_factory=set)
    last_node: NodeId | None = None
    was_lost: bool = False  # with its last node
    num_nodes_lost: int = 0
    was_moved: bool = False  # so no node may refuse it
    abort_message: str | None = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.prompt)


class Placements(Generic[T]):
    """Finds tickets by their keys' numbers."""

    def __init__(self) -> None:
        self.placed: dict[int, Ticket[T]] = {}
        self.by_origin: dict[int, Ticket[T]] = {}
        self.loads: Counter[NodeId] = Counter()

    def on(self, node: NodeId) -> list[Ticket[T]]:
        return [ticket for ticket in self.placed.values() if ticket.placement and ticket.placement.node == node]

    def leaving(self, node: NodeId) -> list[Ticket[T]]:
        return [ticket for ticket in self.by_origin.values() if ticket.origin and ticket.origin.node == node]

    def receiving(self) -> set[NodeId]:
        """The nodes that have yet to answer for a sample that is moving to them."""
        return {ticket.placement.node for ticket in self.by_origin.values() if ticket.placement}

    def add(self, ticket: Ticket[T], placement: Placement) -> None:
        ticket.placement, self.placed[placement.key.number] = placement, ticket
        self.loads[placement.node] += 1

    def remove(self, ticket: Ticket[T]) -> Placement:
        assert ticket.placement is not None
        placement, ticket.placement = ticket.placement, None
        del self.placed[placement.key.number]
        self.loads[placement.node] -= 1
        if not self.loads[placement.node]:
            del self.loads[placement.node]
        return placement

    def begin_move(self, ticket: Ticket[T]) -> None:
        ticket.is_moving, ticket.origin = True, self.remove(ticket)
        self.by_origin[ticket.origin.key.number] = ticket

    def take_origin(self, ticket: Ticket[T]) -> Placement | None:
        origin, ticket.origin = ticket.origin, None
        if origin:
            del self.by_origin[origin.key.number]
        return origin
