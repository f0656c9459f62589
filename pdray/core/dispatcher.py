"""A client's state machine: it routes requests, and moves them on when their node is lost."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pdray.policies.routing import PrefixRouter
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.requests import (
    Abort,
    AbortMatching,
    ClientMessage,
    FinishReason,
    Output,
    Request,
    RequestKey,
    Submit,
)

MAX_NODES_LOST = 3  # so that a request that kills nodes cannot take the cluster down
PLACEMENT_TIMEOUT = 120.0

T = TypeVar("T")


@dataclass(eq=False)
class _Ticket(Generic[T]):
    owner: T
    request: Request
    delivered: list[int] = field(default_factory=list)
    key: RequestKey | None = None
    node: NodeId | None = None
    unplaced_since: float = 0.0
    num_nodes_lost: int = 0
    aborting: bool = False


class Dispatcher(Generic[T]):
    """Each request has an owner, who gets its outputs in order. Exactly one of them finishes it."""

    def __init__(self, client: str) -> None:
        self.mail: list[tuple[NodeId, ClientMessage]] = []
        self.outputs: list[tuple[T, Output]] = []
        self.stranded: list[T] = []  # owners whose requests found no node in time
        self._client = client
        self._view = View()
        self._router = PrefixRouter(affinity=16)
        self._tickets: dict[T, _Ticket[T]] = {}
        self._placed: dict[RequestKey, _Ticket[T]] = {}
        self._unplaced: dict[T, _Ticket[T]] = {}
        self._own_load: Counter[NodeId] = Counter()
        self._other_load: dict[NodeId, int] = {}
        self._num_keys = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def submit(self, samples: Iterable[tuple[T, Request]], now: float) -> None:
        for owner, request in samples:
            self._tickets[owner] = self._unplaced[owner] = _Ticket(owner, request, unplaced_since=now)
        self._place()

    def cancel(self, owner: T) -> None:
        """Stops a request whose owner wants to hear no more of it."""
        if ticket := self._tickets.get(owner):
            if ticket.node and ticket.key:
                self.mail.append((ticket.node, Abort(ticket.key)))
            self._forget(ticket)

    def abort(self, rid: str | None) -> None:
        """Aborts the matching requests of every client. Their owners get the tokens so far."""
        self.mail += [(node, AbortMatching(rid)) for node in self._view.decode_nodes]
        for ticket in list(self._tickets.values()):
            if rid in (None, ticket.request.rid):
                ticket.aborting = True
                if ticket.node is None:
                    self._end_here(ticket, "aborted on request")

    def on_output(self, output: Output) -> None:
        if ticket := self._placed.get(output.key):
            ticket.delivered += output.token_ids
            self.outputs.append((ticket.owner, output))
            if output.finish:
                self._forget(ticket)

    def on_view(self, view: View, now: float) -> None:
        lost = [node for node in self._view.decode_nodes if node not in view.decode_nodes]
        self._view = view
        self._other_load = {
            node: max(0, view.loads.get(node.name, 0) - self._own_load[node]) for node in view.decode_nodes
        }
        for node in lost:
            self.on_node_lost(node, now)
        self._place()
        for ticket in list(self._unplaced.values()):
            if now - ticket.unplaced_since > PLACEMENT_TIMEOUT:
                self._forget(ticket)
                self.stranded.append(ticket.owner)

    def on_node_lost(self, node: NodeId, now: float) -> None:
        """The tokens delivered so far are all the state there is, so the requests go on from them."""
        for ticket in [ticket for ticket in self._placed.values() if ticket.node == node]:
            ticket.num_nodes_lost += 1
            if ticket.aborting:
                self._end_here(ticket, "aborted on request")
            elif ticket.num_nodes_lost == MAX_NODES_LOST:
                self._end_here(ticket, f"given up: {MAX_NODES_LOST} nodes were lost while they held this request")
            else:
                self._unplace(ticket)
                ticket.unplaced_since, self._unplaced[ticket.owner] = now, ticket
        self._place()

    def _place(self) -> None:
        if not self._view.decode_nodes:
            return
        prompt, node = None, self._view.decode_nodes[0]
        for ticket in self._unplaced.values():
            # The samples of a prompt stay together, so that its KV is made and moved once.
            if ticket.request.prompt is not prompt:
                prompt = ticket.request.prompt
                loads = {node: load + self._own_load[node] for node, load in self._other_load.items()}
                node = self._router.choose(prompt, loads)
            self._num_keys += 1
            ticket.key, ticket.node = RequestKey(self._client, self._num_keys), node
            self._placed[ticket.key] = ticket
            self._own_load[node] += 1
            self.mail.append((node, Submit(ticket.key, ticket.request, tuple(ticket.delivered))))
        self._unplaced.clear()

    def _end_here(self, ticket: _Ticket[T], message: str) -> None:
        finish = FinishReason("abort", message=message)
        self.outputs.append(
            (ticket.owner, Output(RequestKey(self._client, 0), [], [], self._view.version, [], 0, 0, finish))
        )
        self._forget(ticket)

    def _unplace(self, ticket: _Ticket[T]) -> None:
        if ticket.key and ticket.node:
            del self._placed[ticket.key]
            self._own_load -= Counter([ticket.node])
        ticket.key = ticket.node = None

    def _forget(self, ticket: _Ticket[T]) -> None:
        self._unplace(ticket)
        self._unplaced.pop(ticket.owner, None)
        del self._tickets[ticket.owner]
