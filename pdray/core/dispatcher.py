"""A client's state machine: it finds each request a node, and another when that one is full or lost."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from pdray.core.abort_watch import AbortWatch
from pdray.core.backlog import Backlog
from pdray.policies.backpressure import SendWindow
from pdray.policies.routing import PrefixRouter
from pdray.protocol.aborts import ON_REQUEST, AbortInquiry, AbortNews
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.errors import EngineUnavailableError, PdrayError, QueueFullError
from pdray.protocol.requests import (
    Abort,
    AbortMatching,
    ClientMessage,
    FinishReason,
    NodeReply,
    Output,
    Refused,
    Request,
    RequestKey,
    StepTokens,
    Submit,
)

MAX_NODES_LOST = 3  # so that a request that kills nodes cannot take the cluster down
PLACEMENT_TIMEOUT = 120.0

T = TypeVar("T")


class Move(NamedTuple, Generic[T]):
    """A request has been sent to a node. If it was on one before, that one refused it or was lost."""

    owner: T
    to: NodeId
    previous: NodeId | None
    was_lost: bool


@dataclass
class OwnedTokens(Generic[T]):
    """A step's tokens, with the owner of each row, or None where its request has ended or moved."""

    owners: list[T | None]
    tokens: StepTokens


@dataclass(eq=False)
class _Ticket(Generic[T]):
    owner: T
    request: Request
    submitted_at: float
    priority: int  # in the backlog, which may promote it
    delivered: list[int] = field(default_factory=list)
    delivered_epoch: int = 0  # of the weights that made the last of those
    placement: tuple[NodeId, RequestKey] | None = None
    refused_by: set[NodeId] = field(default_factory=set)
    last_node: NodeId | None = None
    was_lost: bool = False  # with its last node
    num_nodes_lost: int = 0
    was_moved: bool = False  # so no node may refuse it
    abort_message: str | None = None


@dataclass
class _Node:
    own_load: int = 0
    other_load: int = 0
    window: SendWindow = field(default_factory=SendWindow)


class Dispatcher(Generic[T]):
    """Each request's owner gets its outputs in order, and then exactly one ending: a finish or an error."""

    def __init__(self, client: str, now: float) -> None:
        self.mail: list[tuple[NodeId, ClientMessage]] = []
        self.outputs: list[tuple[T, Output | PdrayError] | OwnedTokens[T]] = []
        self.moves: list[Move[T]] = []
        self.abort_watch = AbortWatch()
        self._client = client
        self._view = View()
        self._router = PrefixRouter(affinity=16)
        self._nodes: defaultdict[NodeId, _Node] = defaultdict(_Node)
        self._tickets: dict[T, _Ticket[T]] = {}
        self._by_rid: defaultdict[str, dict[_Ticket[T], None]] = defaultdict(dict)
        self._placed: dict[int, _Ticket[T]] = {}  # by their keys' numbers
        self._unplaced: dict[_Ticket[T], None] = {}  # these go as soon as any node serves
        self._backlog = Backlog[_Ticket[T]]()  # these wait for room
        self._deadlines: dict[_Ticket[T], float] = {}
        self._now = self._had_nodes_at = now
        self._unpaused_time = 0.0
        self._num_keys = 0

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def needs_frequent_ticks(self) -> bool:
        return bool(self._backlog or self._deadlines or self.abort_watch.has_new)

    def submit(self, samples: Iterable[tuple[T, Request]], now: float) -> None:
        self._pass_time(now)
        for owner, request in samples:
            ticket = self._tickets[owner] = _Ticket(owner, request, now, request.priority)
            self._by_rid[request.rid][ticket] = None
            self.abort_watch.add(ticket)
            if request.wait_for_room:
                self._backlog.add(ticket)
            else:
                self._unplaced[ticket] = None
            if request.timeout is not None:
                self._deadlines[ticket] = self._unpaused_time + request.timeout
        self._place()

    def cancel(self, owner: T) -> None:
        """Stops a request whose owner wants to hear no more of it."""
        if ticket := self._tickets.get(owner):
            if ticket.placement:
                self.mail.append((ticket.placement[0], Abort(ticket.placement[1], "cancelled")))
            self._forget(ticket)

    def abort(self, owner: T, message: str) -> None:
        """Stops a request. Its owner gets the tokens so far."""
        if (ticket := self._tickets.get(owner)) and not ticket.abort_message:
            ticket.abort_message = message
            if ticket.placement:
                self.mail.append((ticket.placement[0], Abort(ticket.placement[1], message)))
            else:
                self._end_here(ticket, message)

    def abort_matching(self, rid: str | None) -> None:
        """Aborts the requests that have this `rid`, or all: its own, and every client's that a node holds."""
        self.mail += [(node, AbortMatching(rid)) for node in self._view.decode_nodes]
        for ticket in self._matching(rid):
            self.abort(ticket.owner, ON_REQUEST)

    def take_abort_inquiry(self) -> AbortInquiry | None:
        """A question for the controller. The driver repeats it until it can pass an answer to `on_abort_news`."""
        if self._backlog or self._unplaced:  # no node can abort these; the others can wait for a tick
            self.abort_watch.hurry()
        return self.abort_watch.take_inquiry(self._view.last_abort)

    def on_abort_news(self, news: AbortNews) -> None:
        for rid, message in news.aborts:
            for ticket in filter(self.abort_watch.is_older, self._matching(rid)):
                self.abort(ticket.owner, message)
        self.abort_watch.on_answer(news)

    def on_replies(self, replies: Iterable[NodeReply]) -> None:
        for reply in replies:
            if isinstance(reply, StepTokens):
                self._on_tokens(reply)
                continue
            ticket = self._placed.get(reply.key.number)
            if ticket and isinstance(reply, Refused):
                self._on_refusal(ticket)
            elif ticket and isinstance(reply, Output):
                ticket.delivered += reply.token_ids
                if reply.token_ids:
                    ticket.delivered_epoch = reply.version.epoch
                self.outputs.append((ticket.owner, reply))
                if reply.finish:
                    if ticket.placement and len(self._nodes) > 1:  # so that its next turn returns to this KV
                        self._router.learn(ticket.request.prompt, ticket.delivered, ticket.placement[0])
                    self._forget(ticket)
        self._place()

    def on_view(self, view: View, now: float) -> None:
        self._pass_time(now)
        self._view = view
        for node in [node for node in self._nodes if node not in view.decode_nodes]:
            self._move_on_from(node)
            del self._nodes[node]
        for node in view.decode_nodes:
            self._nodes[node].other_load = max(0, view.loads.get(node.name, 0) - self._nodes[node].own_load)
        self.tick(now)

    def on_node_lost(self, node: NodeId) -> None:
        """The node holds nothing of this client's any more, whatever the view says."""
        self._move_on_from(node)
        self._place()

    def on_lease_expired(self, node: NodeId) -> None:
        """This client was too busy to poll, so the node dropped its requests. They go on, and no node is blamed."""
        for number, ticket in list(self._placed.items()):
            if ticket.placement == (node, key := RequestKey(self._client, number)):
                self.mail.append((node, Abort(key, "cancelled")))  # it may have arrived after the others were dropped
                self._unplace(ticket)
                ticket.last_node = None
                self._resume(ticket)
        self._place()

    def tick(self, now: float) -> None:
        self._pass_time(now)
        self.abort_watch.hurry()
        for ticket in [ticket for ticket, deadline in self._deadlines.items() if deadline <= self._unpaused_time]:
            self.abort(ticket.owner, f"its timeout of {ticket.request.timeout:g} s passed")
        for node in self._nodes.values() if self._backlog else ():
            node.window.on_tick(node.own_load)
        self._place()
        if now - self._had_nodes_at > PLACEMENT_TIMEOUT:
            reason = f"no decode node has served for {PLACEMENT_TIMEOUT:g} s ({'; '.join(self._view.problems)})"
            for ticket in list(self._tickets.values()):
                if now - ticket.submitted_at > PLACEMENT_TIMEOUT:
                    self._fail(ticket, EngineUnavailableError(reason))

    def _matching(self, rid: str | None) -> list[_Ticket[T]]:
        return list(self._tickets.values() if rid is None else self._by_rid.get(rid, ()))

    def _pass_time(self, now: float) -> None:
        if self._view.gate == "open":
            self._unpaused_time += now - self._now
        if self._view.decode_nodes:
            self._had_nodes_at = now
        self._now = now

    def _on_tokens(self, tokens: StepTokens) -> None:
        owners: list[T | None] = []
        epoch = tokens.version.epoch
        for ticket, token in zip(map(self._placed.get, tokens.numbers), tokens.token_ids, strict=True):
            if ticket:
                ticket.delivered.append(token)
                ticket.delivered_epoch = epoch
            owners.append(ticket.owner if ticket else None)
        self.outputs.append(OwnedTokens(owners, tokens))

    def _on_refusal(self, ticket: _Ticket[T]) -> None:
        node = self._unplace(ticket)
        if ticket.abort_message:
            self._end_here(ticket, ticket.abort_message)
        elif ticket.request.wait_for_room:
            self._nodes[node].window.on_refusal(self._nodes[node].own_load)
            self._backlog.add(ticket, first=True)
        else:
            ticket.refused_by.add(node)
            self._unplaced[ticket] = None

    def _move_on_from(self, node: NodeId) -> None:
        for ticket in [ticket for ticket in self._placed.values() if ticket.placement and ticket.placement[0] == node]:
            self._unplace(ticket)
            ticket.num_nodes_lost += 1
            ticket.was_lost = True
            self._resume(ticket)

    def _resume(self, ticket: _Ticket[T]) -> None:
        """The tokens delivered so far are all the state there is, so the request goes on from them."""
        ticket.was_moved = True
        ticket.refused_by.clear()
        if ticket.abort_message:
            self._end_here(ticket, ticket.abort_message)
        elif ticket.num_nodes_lost == MAX_NODES_LOST:
            self._end_here(ticket, f"given up: {MAX_NODES_LOST} nodes were lost while they held this request")
        else:
            self._unplaced[ticket] = None

    def _place(self) -> None:
        alive = self._view.decode_nodes
        nodes = [node for node in alive if node.name not in self._view.leaving] or alive
        if not nodes:
            return
        last: tuple[list[int], NodeId] | None = None
        for ticket in list(self._unplaced):
            if candidates := [node for node in nodes if node not in ticket.refused_by]:
                last = self._send(ticket, candidates, last)
            else:
                self._fail(ticket, QueueFullError("the queue is full (max_queued_requests); retry, or wait_for_room"))
        while self._backlog and (
            candidates := [node for node in nodes if self._nodes[node].own_load < self._nodes[node].window.size]
        ):
            last = self._send(self._backlog.take(), candidates, last)

    def _send(
        self, ticket: _Ticket[T], candidates: list[NodeId], last: tuple[list[int], NodeId] | None
    ) -> tuple[list[int], NodeId]:
        prompt = ticket.request.prompt
        # The samples of a prompt stay together, so that its KV is made and moved once.
        if last and last[0] is prompt and last[1] in candidates:
            node = last[1]
        else:
            loads = {node: self._nodes[node].own_load + self._nodes[node].other_load for node in candidates}
            node = self._router.choose(prompt, loads)
        self._dequeue(ticket)
        self._num_keys += 1
        key = RequestKey(self._client, self._num_keys)
        ticket.placement, self._placed[key.number] = (node, key), ticket
        self._nodes[node].own_load += 1
        submit = Submit(key, ticket.request, tuple(ticket.delivered), ticket.was_moved, ticket.delivered_epoch)
        self.mail.append((node, submit))
        self.moves.append(Move(ticket.owner, node, ticket.last_node, ticket.was_lost))
        ticket.last_node, ticket.was_lost = node, False
        return prompt, node

    def _end_here(self, ticket: _Ticket[T], message: str) -> None:
        finish = FinishReason("abort", message=message)
        self.outputs.append((ticket.owner, Output(RequestKey(self._client, 0), self._view.version, finish=finish)))
        self._forget(ticket)

    def _fail(self, ticket: _Ticket[T], error: PdrayError) -> None:
        self.outputs.append((ticket.owner, error))
        self._forget(ticket)

    def _unplace(self, ticket: _Ticket[T]) -> NodeId:
        assert ticket.placement is not None
        (node, key), ticket.placement = ticket.placement, None
        del self._placed[key.number]
        self._nodes[node].own_load -= 1
        return node

    def _dequeue(self, ticket: _Ticket[T]) -> None:
        self._unplaced.pop(ticket, None)
        self._backlog.discard(ticket)

    def _forget(self, ticket: _Ticket[T]) -> None:
        if ticket.placement:
            self._unplace(ticket)
        self._dequeue(ticket)
        self._deadlines.pop(ticket, None)
        self.abort_watch.remove(ticket)
        del self._tickets[ticket.owner], self._by_rid[ticket.request.rid][ticket]
        if not self._by_rid[ticket.request.rid]:
            del self._by_rid[ticket.request.rid]
