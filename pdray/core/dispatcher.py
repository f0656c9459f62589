"""A client's state machine: it finds each request a node, and another when that one is full, busy or lost."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, Literal, NamedTuple, TypeVar

from pdray.core.abort_watch import AbortWatch
from pdray.core.backlog import Backlog
from pdray.core.balancer import Balancer
from pdray.core.tickets import Placement, Placements, Ticket
from pdray.policies.backpressure import SendWindow, is_unsent_count_due
from pdray.policies.balancing import MovePolicy
from pdray.policies.routing import PrefixRouter
from pdray.protocol.aborts import AT_A_STOP_STRING, ON_REQUEST, AbortInquiry, AbortNews
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.errors import EngineUnavailableError, PdrayError, QueueFullError
from pdray.protocol.moves import MOVED, Load, Passage, Reinstate, Release, Released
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
    StartAfresh,
    StepTokens,
    Submit,
    Unsent,
)

MAX_NODES_LOST = 3  # so that a request that kills nodes cannot take the cluster down
PLACEMENT_TIMEOUT = 120.0

T = TypeVar("T")

Cause = Literal["refused", "lost", "busy"]


class Move(NamedTuple, Generic[T]):
    """A request has gone to a node. If it was on one before, `cause` says why it left."""

    owner: T
    to: NodeId
    previous: NodeId | None
    cause: Cause


@dataclass
class OwnedTokens(Generic[T]):
    """A step's tokens, with the owner of each row, or None where its request has ended or moved."""

    owners: list[T | None]
    tokens: StepTokens


@dataclass
class _Node:
    other_load: int = 0
    window: SendWindow = field(default_factory=SendWindow)


class _BacklogReport(NamedTuple):
    """What a node last heard of the backlog."""

    node: NodeId | None = None
    num_samples: int = 0
    at: float = 0.0


class Dispatcher(Generic[T]):
    """Each request's owner gets its outputs in order, and then exactly one ending: a finish or an error."""

    def __init__(self, client: str, now: float, move_policy: MovePolicy | None = None) -> None:
        self.mail: list[tuple[NodeId, ClientMessage]] = []
        self.outputs: list[tuple[T, Output | PdrayError] | OwnedTokens[T]] = []
        self.moves: list[Move[T]] = []
        self.abort_watch = AbortWatch()
        self._client = client
        self._view = View()
        self._router = PrefixRouter(affinity=16)
        self._nodes: defaultdict[NodeId, _Node] = defaultdict(_Node)
        self._tickets: dict[T, Ticket[T]] = {}
        self._by_rid: defaultdict[str, dict[Ticket[T], None]] = defaultdict(dict)
        self._places = Placements[T]()
        self._balancer = Balancer(move_policy or MovePolicy())
        self._unplaced: dict[Ticket[T], None] = {}  # these go as soon as any node serves
        self._backlog = Backlog[Ticket[T]]()  # these wait for room
        self._told = _BacklogReport()
        self._absent: dict[str, NodeId] = {}  # by name: nodes that have dropped out of the view
        self._deadlines: dict[Ticket[T], float] = {}
        self._now = self._had_nodes_at = now
        self._unpaused_time = 0.0
        self._numbers = count(1)

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def needs_frequent_ticks(self) -> bool:
        return bool(self._backlog or self._deadlines or self.abort_watch.has_new or self._balancer.is_resting)

    def submit(self, samples: Iterable[tuple[T, Request]], now: float) -> None:
        self._pass_time(now)
        for owner, request in samples:
            ticket = self._tickets[owner] = Ticket(owner, request, now, request.priority)
            self._by_rid[request.rid][ticket] = None
            self.abort_watch.add(ticket)
            if request.wait_for_room:
                self._backlog.add(ticket)
            else:
                self._unplaced[ticket] = None
            if request.timeout is not None:
                self._deadlines[ticket] = self._unpaused_time + request.timeout
        self._place()

    def cancel(self, owner: T, *, is_complete: bool = False) -> None:
        """Stops a request whose owner wants to hear no more of it."""
        if ticket := self._tickets.get(owner):
            if ticket.placement:
                self._send_abort(ticket.placement, AT_A_STOP_STRING if is_complete else "cancelled")
            self._forget(ticket)

    def abort(self, owner: T, message: str) -> None:
        """Stops a request. Its owner gets the tokens so far."""
        if (ticket := self._tickets.get(owner)) and not ticket.abort_message:
            ticket.abort_message = message
            if ticket.placement:
                self._send_abort(ticket.placement, message)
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
            match reply:
                case StepTokens():
                    self._on_tokens(reply)
                case Load():
                    self._balancer.on_load(reply)
                case Released():
                    self._on_released(reply)
                case Output(key) if ticket := self._places.placed.get(key.number):
                    self._on_output(ticket, reply)
                case Refused(key) if ticket := self._places.placed.get(key.number):
                    self._on_refusal(ticket)
                case Output(key, finish=FinishReason(message=str(message))) if key.number in self._places.by_origin:
                    # An abort that found it on the node that it is leaving may have passed the next one already.
                    self._places.take_origin(ticket := self._places.by_origin[key.number])
                    self.abort(ticket.owner, message)
        self._place()

    def on_view(self, view: View, now: float) -> None:
        self._pass_time(now)
        self._view = view
        for node in [node for node in self._nodes if node not in view.decode_nodes]:
            self._absent[node.name] = node
            self._move_on_from(node)
            del self._nodes[node]
        for node in view.decode_nodes:
            if self._absent.pop(node.name, None) == node:  # it was only unwell
                self._start_afresh(node)
            self._nodes[node].other_load = max(0, view.loads.get(node.name, 0) - self._places.loads[node])
        self.tick(now)

    def on_node_lost(self, node: NodeId) -> None:
        """The node holds nothing of this client's any more, whatever the view says."""
        self._move_on_from(node)
        self._place()

    def on_lease_expired(self, node: NodeId) -> None:
        """This client was too busy to poll, so the node dropped its requests. They go on, and no node is blamed."""
        self._balancer.forget(node)
        for ticket in self._places.leaving(node):
            self._places.take_origin(ticket)
        self._start_afresh(node)  # a request may have arrived after the others were dropped
        for ticket in self._places.on(node):
            if not self._take_back(ticket):
                ticket.last_node = None
                self._resume(ticket)
        self._place()

    def tick(self, now: float) -> None:
        self._pass_time(now)
        self.abort_watch.hurry()
        self._balancer.tick(now)
        for ticket in [ticket for ticket, deadline in self._deadlines.items() if deadline <= self._unpaused_time]:
            self.abort(ticket.owner, f"its timeout of {ticket.request.timeout:g} s passed")
        self._report_backlog()  # before the windows widen, as full nodes will send those samples back
        for node, record in self._nodes.items() if self._backlog else ():
            record.window.on_tick(self._places.loads[node])
        self._place()
        if now - self._had_nodes_at > PLACEMENT_TIMEOUT:
            reason = f"no decode node has served for {PLACEMENT_TIMEOUT:g} s ({'; '.join(self._view.problems)})"
            for ticket in list(self._tickets.values()):
                if now - ticket.submitted_at > PLACEMENT_TIMEOUT:
                    self._fail(ticket, EngineUnavailableError(reason))

    def _matching(self, rid: str | None) -> list[Ticket[T]]:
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
        for ticket, token in zip(map(self._places.placed.get, tokens.numbers), tokens.token_ids, strict=True):
            if ticket:
                ticket.delivered.append(token)
                ticket.delivered_epoch = epoch
            owners.append(ticket.owner if ticket else None)
        self.outputs.append(OwnedTokens(owners, tokens))

    def _on_output(self, ticket: Ticket[T], output: Output) -> None:
        assert ticket.placement is not None
        node = ticket.placement.node
        if ticket.is_moving:
            self._drop_origin(ticket)
            self._router.remember(ticket.request.prompt, node)
            self.moves.append(Move(ticket.owner, node, ticket.last_node, "busy"))
            ticket.is_moving, ticket.was_lost, ticket.last_node = False, False, node
            if not (output.token_ids or output.finish):
                return
        ticket.delivered += output.token_ids
        if output.token_ids:
            ticket.delivered_epoch = output.version.epoch
        self.outputs.append((ticket.owner, output))
        if output.finish:
            if len(self._nodes) > 1:  # so that its next turn returns to this KV
                self._router.learn(ticket.request.prompt, ticket.delivered, node)
            self._forget(ticket)

    def _on_released(self, released: Released) -> None:
        target = self._balancer.on_released(released, self._now)
        for number, passage in released.samples.items():
            ticket = self._places.placed.get(number)
            if ticket is None or ticket.placement is None or ticket.abort_message:
                continue  # an abort is on its way to that node
            # Until the controller's log covers a sample, another client's abort could miss it on both nodes.
            if target and target in self._nodes and self.abort_watch.is_older(ticket):
                self._places.begin_move(ticket)
                self._submit(ticket, target, passage)
            else:
                self._reinstate(ticket.placement)

    def _on_refusal(self, ticket: Ticket[T]) -> None:
        assert ticket.placement is not None
        node, was_admitted = ticket.placement.node, ticket.is_moving
        if self._take_back(ticket):
            return
        if was_admitted or ticket.abort_message:
            self._resume(ticket)
        elif ticket.request.wait_for_room:
            self._nodes[node].window.on_refusal(self._places.loads[node])
            self._backlog.add(ticket, first=True)
        else:
            ticket.refused_by.add(node)
            self._unplaced[ticket] = None

    def _move_on_from(self, node: NodeId) -> None:
        self._balancer.forget(node)
        for ticket in self._places.leaving(node):
            self._places.take_origin(ticket)
            ticket.was_lost = True  # unless the node that it is moving to takes it
        for ticket in self._places.on(node):
            if not self._take_back(ticket):
                ticket.num_nodes_lost += 1
                ticket.was_lost = True
                self._resume(ticket)

    def _take_back(self, ticket: Ticket[T]) -> bool:
        """Takes it off its node. Returns whether it has gone back to one that it was moving from."""
        self._places.remove(ticket)
        ticket.is_moving = False
        if origin := self._places.take_origin(ticket):
            self._places.add(ticket, origin)
            if ticket.abort_message:
                self._send_abort(origin, ticket.abort_message)
            else:
                self._reinstate(origin)
        return origin is not None

    def _reinstate(self, placement: Placement) -> None:
        self.mail.append((placement.node, Reinstate(self._client, next(self._numbers), placement.key.number)))
        self._balancer.rest(placement.node, self._now)

    def _drop_origin(self, ticket: Ticket[T]) -> None:
        if origin := self._places.take_origin(ticket):
            self._send_abort(origin, MOVED)

    def _start_afresh(self, node: NodeId) -> None:
        self.mail.append((node, StartAfresh(self._client, next(self._numbers))))

    def _send_abort(self, placement: Placement, message: str) -> None:
        self.mail.append((placement.node, Abort(placement.key, message)))

    def _resume(self, ticket: Ticket[T]) -> None:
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
            candidates := [node for node in nodes if self._places.loads[node] < self._nodes[node].window.size]
        ):
            last = self._send(self._backlog.take(), candidates, last)
        self._report_if_emptied_or_begun()
        if len(alive) > 1 and self._view.gate == "open":
            own_loads = {node: self._places.loads[node] for node in alive}
            # A sample that the controller's log does not cover is put back, and a running one would have lost its KV.
            receiving, is_logged = self._places.receiving(), not self.abort_watch.is_asking
            for ask in self._balancer.plan(own_loads, nodes, self._numbers, receiving, may_move_running=is_logged):
                self.mail.append(
                    (
                        ask.source,
                        Release(self._client, ask.number, ask.amount, ask.long_run, ask.longer_than, ask.num_free),
                    )
                )
                self.abort_watch.hurry()

    def _report_if_emptied_or_begun(self) -> None:
        if bool(self._backlog) != bool(self._told.num_samples):
            self._report_backlog()

    def _report_backlog(self) -> None:
        if not (alive := self._view.decode_nodes):
            return
        backlog, now = self._backlog, self._now
        if self._told.node not in alive:
            self._told = _BacklogReport(alive[0])
        node, told, at = self._told
        assert node is not None
        if is_unsent_count_due(count=len(backlog), told=told, seconds_ago=now - at):
            sizes = len(backlog), backlog.num_tokens, backlog.longest_wait(now)
            self.mail.append((node, Unsent(self._client, next(self._numbers), *sizes)))
            self._told = _BacklogReport(node, len(backlog), now)

    def _send(
        self, ticket: Ticket[T], candidates: list[NodeId], last: tuple[list[int], NodeId] | None
    ) -> tuple[list[int], NodeId]:
        prompt = ticket.request.prompt
        # The samples of a prompt stay together, so that its KV is made and moved once.
        if last and last[0] is prompt and last[1] in candidates:
            node = last[1]
        else:
            loads = {node: self._places.loads[node] + self._nodes[node].other_load for node in candidates}
            hinted = next((node for node in candidates if node.name == ticket.request.node_hint), None)
            node = self._router.choose(prompt, loads, all_are_full=self._balancer.are_full(loads), holder=hinted)
        self._dequeue(ticket)
        self._submit(ticket, node)
        self.moves.append(Move(ticket.owner, node, ticket.last_node, "lost" if ticket.was_lost else "refused"))
        ticket.last_node, ticket.was_lost = node, False
        return prompt, node

    def _submit(self, ticket: Ticket[T], node: NodeId, passage: Passage | None = None) -> None:
        key, must_stay = RequestKey(self._client, next(self._numbers)), ticket.was_moved and passage is None
        self._places.add(ticket, Placement(node, key))
        submit = Submit(key, ticket.request, tuple(ticket.delivered), must_stay, ticket.delivered_epoch, passage)
        self.mail.append((node, submit))

    def _end_here(self, ticket: Ticket[T], message: str) -> None:
        finish = FinishReason("abort", message=message)
        self.outputs.append((ticket.owner, Output(RequestKey(self._client, 0), self._view.version, finish=finish)))
        self._forget(ticket)

    def _fail(self, ticket: Ticket[T], error: PdrayError) -> None:
        self.outputs.append((ticket.owner, error))
        self._forget(ticket)

    def _dequeue(self, ticket: Ticket[T]) -> None:
        self._unplaced.pop(ticket, None)
        self._backlog.discard(ticket)

    def _forget(self, ticket: Ticket[T]) -> None:
        if ticket.placement:
            self._places.remove(ticket)
        self._drop_origin(ticket)
        self._dequeue(ticket)
        self._report_if_emptied_or_begun()
        self._deadlines.pop(ticket, None)
        self.abort_watch.remove(ticket)
        del self._tickets[ticket.owner], self._by_rid[ticket.request.rid][ticket]
        if not self._by_rid[ticket.request.rid]:
            del self._by_rid[ticket.request.rid]
