"""The controller's state machine: pauses, commits and joins, one at a time."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from pdray.core.barrier import Barrier, Steps
from pdray.core.membership import Membership, Seat
from pdray.protocol.cluster import PAUSE_MODES, NodeId, Orders, PauseMode, Role, Share, View
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.protocol.requests import Version

DRAIN_TIMEOUT = 600.0
JOIN_TIMEOUT = 1800.0


class Kill(NamedTuple):
    node: NodeId


class Join(NamedTuple):
    """Give `node` the committed weights: from `source`, or from the launch checkpoint if that is None.

    If that fails, for the loss of `source` too, the driver sets the seat's `join_error`.
    """

    node: NodeId
    source: NodeId | None
    version: Version


@dataclass(eq=False)
class Operation:
    steps: Steps
    mode: PauseMode | None = None
    done: bool = False
    error: PdrayError | None = None


class Coordinator:
    """Operations run in the order that they were asked for, so any race between them has a serial result."""

    def __init__(self, roles: Mapping[str, Role], shares: dict[str, Share], *, term: int, node_timeout: float) -> None:
        """`roles` names the nodes that can be asked for their orders. `shares` stands if none has any."""
        self.membership = Membership(roles, node_timeout)
        self.orders = Orders(shares=shares)
        self.term = term
        self.recovered = False
        self._barrier = Barrier(self.membership, lambda: self.orders)
        self._recalled: set[str] = set()
        self._effects: list[Kill | Join] = []
        self._operations = deque([Operation(self._recover())])
        self._last_join: Operation | None = None

    def pause(self, mode: PauseMode, drain_timeout: float = DRAIN_TIMEOUT) -> Operation:
        return self._enqueue(self._pause(mode, drain_timeout), mode)

    def resume(self) -> Operation:
        return self._enqueue(self._resume())

    def flush_cache(self) -> Operation:
        return self._enqueue(self._flush_cache())

    def commit(self, update_id: str, name: str | None, mode: PauseMode | None, keep_pause: bool) -> Operation:
        return self._enqueue(self._commit(update_id, name, mode, keep_pause))

    def rename(self, name: str) -> Operation:
        return self._enqueue(self._while_paused("in_place", self._rename(name), escalate=False))

    def resize(self, shares: dict[str, Share], leaving: frozenset[str]) -> Operation:
        """Sets which nodes there should be. Any that is left out must have been drained and then killed."""
        # Noted at once, since a pause that is ahead in the queue may be waiting to hear that a writer is dead.
        self.membership.wanted = frozenset(shares)
        return self._enqueue(self._resize(shares, leaving))

    def settle(self) -> Operation:
        """Ends once earlier operations have, a commit that a new controller found among them."""
        return self._enqueue(self._barrier.until_confirmed("answer"))

    def recall(self, name: str, orders: Orders) -> None:
        """Takes the orders that a node had when it first heard from this controller."""
        self._recalled.add(name)
        if not self.recovered and orders.serial > self.orders.serial:
            self.orders = orders

    def advance(self, elapsed: float) -> list[Kill | Join]:
        # If the controller itself was stopped or starved, that says nothing about the nodes.
        self.membership.now += min(elapsed, 1.0)
        self._review()
        # A join takes its turn like any other operation, or a busy trainer would keep replacements out.
        may_join = self.recovered and (self._last_join is None or self._last_join.done)
        if may_join and self.membership.joiners(self.orders):
            self._last_join = self._enqueue(self._join())
        while self._operations and self._step(self._operations[0]):
            self._operations.popleft().done = True
        effects, self._effects = self._effects, []
        return effects

    def view(self, loads: dict[str, int]) -> View:
        orders, seats = self.orders, self.membership.seats
        problems = {name: problem for name, seat in seats.items() if (problem := self.problem(seat))}
        usable = [member for member in orders.members if member.id.name not in problems]
        decode_nodes = tuple(member.id for member in usable if member.role == "decode")
        return View(
            decode_nodes=decode_nodes,
            leaving=orders.leaving,
            loads=loads,
            version=orders.version,
            gate=orders.gate,
            healthy=orders.launched and bool(decode_nodes),
            problems=tuple(f"{name}: {problem}" for name, problem in problems.items()),
        )

    def problem(self, seat: Seat) -> str | None:
        if problem := self.membership.fault(seat) or seat.join_error:
            return problem
        if seat.status.state == "joining" and self.orders.version.epoch and not self.orders.members:
            return "no node holds the committed weights; send a full update"
        if seat.status.state not in ("serving", "draining"):
            return seat.status.state
        return "evicted, and being replaced" if self.orders.is_evicted(seat.id) else None

    def _recover(self) -> Steps:
        """Carries on from the latest orders that any node has, finishing a commit that it finds."""
        membership = self.membership
        seats = membership.seats
        while not all(name in self._recalled or seat.gone for name, seat in seats.items()):
            if self.orders.launched and membership.now > membership.timeout:
                break
            yield
        membership.adopt(self.orders)
        self.recovered = True
        self._order(serial=(self.term, 0))
        self._review()
        try:
            yield from self._barrier.until_confirmed("recover")
        finally:
            if not self.orders.caller_paused:
                self._order(gate="open")

    def _pause(self, mode: PauseMode, drain_timeout: float) -> Steps:
        yield from self._close_gate(mode, drain_timeout)
        self._order(caller_paused=True)
        yield from self._barrier.until_quiet()

    def _resume(self) -> Steps:
        self._order(gate="open", caller_paused=False)
        yield from self._barrier.until_confirmed("continue")

    def _resize(self, shares: dict[str, Share], leaving: frozenset[str]) -> Steps:
        removed = {name: seat.id.incarnation for name, seat in self.membership.seats.items() if name not in shares}
        self.membership.resize(shares)
        self._order(shares=shares, leaving=leaving, dead=self.orders.dead | removed)
        self._review()
        yield from self._barrier.until_confirmed("resize")

    def _flush_cache(self) -> Steps:
        self._order(num_flushes=self.orders.num_flushes + 1)
        yield from self._barrier.until_confirmed("flush")

    def _commit(self, update_id: str, name: str | None, mode: PauseMode | None, keep_pause: bool) -> Steps:
        steps = self._roll_forward(update_id, name, keep_pause)
        yield from self._while_paused(mode or "retract", steps, escalate=mode is not None)

    def _roll_forward(self, update_id: str, name: str | None, keep_pause: bool) -> Steps:
        if not any(seat.status.staged_update == update_id for seat in self.membership.active(self.orders)):
            raise WeightUpdateError("every node that staged this update has gone; send it again")
        old = self.orders.version
        version = Version(old.epoch + 1, old.name if name is None else name)
        # The commit point. From here a node either commits or is evicted.
        self._order(version=version, update_id=update_id, caller_paused=self.orders.caller_paused or keep_pause)
        self._review()
        yield from self._barrier.until_confirmed("commit")
        if not self.orders.members:
            raise EngineUnavailableError("every node died while committing; send a full update")

    def _rename(self, name: str) -> Steps:
        self._order(version=self.orders.version._replace(name=name))
        yield from self._barrier.until_confirmed("take the new name")

    def _while_paused(self, mode: PauseMode, steps: Steps, *, escalate: bool) -> Steps:
        """Runs `steps` on a quiet cluster. It lifts a pause of its own making, never a caller's."""
        if self.orders.caller_paused and not escalate:
            self._order()
            yield from self._barrier.until_quiet()
        else:
            yield from self._close_gate(mode, DRAIN_TIMEOUT)
        try:
            yield from steps
        finally:
            if not self.orders.caller_paused:
                self._order(gate="open")
        yield from self._barrier.until_confirmed("continue")

    def _close_gate(self, mode: PauseMode, drain_timeout: float) -> Steps:
        before = self.orders.gate
        try:
            if before in PAUSE_MODES:
                mode = max(mode, before, key=PAUSE_MODES.index)
            elif mode == "drain":
                self._order(gate="draining")
                yield from self._barrier.until(
                    lambda seat: seat.status.drained or self._escalation() != "drain", "drain", drain_timeout
                )
                mode = self._escalation()
            self._order(gate=mode)
            yield from self._barrier.until_quiet()
        except PdrayError:
            self._order(gate=before)
            raise

    def _escalation(self) -> PauseMode:
        """The strongest pause that has been asked for. It cuts a drain short."""
        modes: list[PauseMode] = ["drain", *(op.mode for op in self._operations if op.mode)]
        return max(modes, key=PAUSE_MODES.index)

    def _join(self) -> Steps:
        membership = self.membership
        joiners = membership.joiners(self.orders)
        source = membership.donor(self.orders) if self.orders.launched else None
        self._effects += [Join(seat.id, source.id if source else None, self.orders.version) for seat in joiners]
        deadline = membership.now + JOIN_TIMEOUT
        # Losing the source ends nothing by itself: a joiner may have all that is left of the weights by then.
        while membership.now < deadline and any(seat in joiners for seat in membership.lacking(self.orders)):
            yield
        for seat in joiners:
            if seat in membership.active(self.orders) and seat not in membership.holders(self.orders):
                seat.join_error = seat.join_error or "the weights did not arrive"
                if source:  # one of its writes may yet land, so the joiner starts afresh
                    self._order(evicted=self.orders.evicted | {seat.id.name: seat.id.incarnation})

    def _enqueue(self, steps: Steps, mode: PauseMode | None = None) -> Operation:
        self._operations.append(Operation(steps, mode))
        return self._operations[-1]

    def _step(self, operation: Operation) -> bool:
        try:
            next(operation.steps)
        except StopIteration:
            return True
        except PdrayError as error:
            operation.error = error
            return True
        return False

    def _review(self) -> None:
        if not self.recovered:
            return
        reviewed = self.membership.review(self.orders)
        if reviewed != self.orders:
            self.orders = reviewed
            self._order()
        self._effects += map(Kill, self.membership.take_kills(self.orders))

    def _order(self, **changes: Any) -> None:
        orders = replace(self.orders, **changes)
        self.orders = replace(orders, serial=(self.term, orders.serial[1] + 1))
