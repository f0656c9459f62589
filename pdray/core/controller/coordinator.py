"""The controller's state machine: pauses, commits and joins, one at a time."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from pdray.core.controller.barrier import Barrier, Steps
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.protocol.cluster import PAUSE_MODES, ClusterState, NodeId, NodeResources, PauseMode, Role, View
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

    def __init__(
        self, roles: Mapping[str, Role], node_resources: dict[str, NodeResources], *, term: int, node_timeout: float
    ) -> None:
        """`roles` names the nodes that can be asked for their orders. `shares` stands if none has any."""
        self.membership = Membership(roles, node_timeout)
        self.cluster_state = ClusterState(node_resources=node_resources)
        self.term = term
        self.recovered = False
        self._barrier = Barrier(self.membership, lambda: self.cluster_state)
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

    def resize(self, node_resources: dict[str, NodeResources], leaving: frozenset[str]) -> Operation:
        """Sets which nodes there should be. Any that is left out must have been drained and then killed."""
        # Noted at once, since a pause that is ahead in the queue may be waiting to hear that a writer is dead.
        self.membership.wanted = frozenset(node_resources)
        return self._enqueue(self._resize(node_resources, leaving))

    def settle(self) -> Operation:
        """Ends once earlier operations have, a commit that a new controller found among them."""
        return self._enqueue(self._barrier.until_confirmed("answer"))

    def recall(self, name: str, cluster_state: ClusterState) -> None:
        """Takes the orders that a node had when it first heard from this controller."""
        self._recalled.add(name)
        if not self.recovered and cluster_state.serial > self.cluster_state.serial:
            self.cluster_state = cluster_state

    def advance(self, elapsed: float) -> list[Kill | Join]:
        # If the controller itself was stopped or starved, that says nothing about the nodes.
        self.membership.now += min(elapsed, 1.0)
        self._review()
        # A join takes its turn like any other operation, or a busy trainer would keep replacements out.
        may_join = self.recovered and (self._last_join is None or self._last_join.done)
        if may_join and self.membership.joiners(self.cluster_state):
            self._last_join = self._enqueue(self._join())
        while self._operations and self._step(self._operations[0]):
            self._operations.popleft().done = True
        effects, self._effects = self._effects, []
        return effects

    def view(self, loads: dict[str, int]) -> View:
        cluster_state, records = self.cluster_state, self.membership.records
        problems = {name: problem for name, record in records.items() if (problem := self.problem(record))}
        usable = [member for member in cluster_state.members if member.id.name not in problems]
        decode_nodes = tuple(member.id for member in usable if member.role == "decode")
        return View(
            decode_nodes=decode_nodes,
            leaving=cluster_state.leaving,
            loads=loads,
            version=cluster_state.version,
            gate=cluster_state.gate,
            healthy=cluster_state.launched and bool(decode_nodes),
            problems=tuple(f"{name}: {problem}" for name, problem in problems.items()),
        )

    def problem(self, record: NodeRecord) -> str | None:
        if problem := self.membership.fault(record) or record.join_error:
            return problem
        if record.status.state == "joining" and self.cluster_state.version.epoch and not self.cluster_state.members:
            return "no node holds the committed weights; send a full update"
        if record.status.state not in ("serving", "draining"):
            return record.status.state
        return "evicted, and being replaced" if self.cluster_state.is_evicted(record.id) else None

    def _recover(self) -> Steps:
        """Carries on from the latest orders that any node has, finishing a commit that it finds."""
        membership = self.membership
        records = membership.records
        while not all(name in self._recalled or record.gone for name, record in records.items()):
            if self.cluster_state.launched and membership.now > membership.timeout:
                break
            yield
        membership.adopt(self.cluster_state)
        self.recovered = True
        self._order(serial=(self.term, 0))
        self._review()
        try:
            yield from self._barrier.until_confirmed("recover")
        finally:
            if not self.cluster_state.caller_paused:
                self._order(gate="open")

    def _pause(self, mode: PauseMode, drain_timeout: float) -> Steps:
        yield from self._close_gate(mode, drain_timeout)
        self._order(caller_paused=True)
        yield from self._barrier.until_quiet()

    def _resume(self) -> Steps:
        self._order(gate="open", caller_paused=False)
        yield from self._barrier.until_confirmed("continue")

    def _resize(self, node_resources: dict[str, NodeResources], leaving: frozenset[str]) -> Steps:
        removed = {
            name: record.id.incarnation
            for name, record in self.membership.records.items()
            if name not in node_resources
        }
        self.membership.resize(node_resources)
        self._order(node_resources=node_resources, leaving=leaving, dead=self.cluster_state.dead | removed)
        self._review()
        yield from self._barrier.until_confirmed("resize")

    def _flush_cache(self) -> Steps:
        self._order(num_flushes=self.cluster_state.num_flushes + 1)
        yield from self._barrier.until_confirmed("flush")

    def _commit(self, update_id: str, name: str | None, mode: PauseMode | None, keep_pause: bool) -> Steps:
        steps = self._roll_forward(update_id, name, keep_pause)
        yield from self._while_paused(mode or "retract", steps, escalate=mode is not None)

    def _roll_forward(self, update_id: str, name: str | None, keep_pause: bool) -> Steps:
        if not any(record.status.staged_update == update_id for record in self.membership.active(self.cluster_state)):
            raise WeightUpdateError("every node that staged this update has gone; send it again")
        old = self.cluster_state.version
        version = Version(old.epoch + 1, old.name if name is None else name)
        # The commit point. From here a node either commits or is evicted.
        self._order(version=version, update_id=update_id, caller_paused=self.cluster_state.caller_paused or keep_pause)
        self._review()
        yield from self._barrier.until_confirmed("commit")
        if not self.cluster_state.members:
            raise EngineUnavailableError("every node died while committing; send a full update")

    def _rename(self, name: str) -> Steps:
        self._order(version=self.cluster_state.version._replace(name=name))
        yield from self._barrier.until_confirmed("take the new name")

    def _while_paused(self, mode: PauseMode, steps: Steps, *, escalate: bool) -> Steps:
        """Runs `steps` on a quiet cluster. It lifts a pause of its own making, never a caller's."""
        if self.cluster_state.caller_paused and not escalate:
            self._order()
            yield from self._barrier.until_quiet()
        else:
            yield from self._close_gate(mode, DRAIN_TIMEOUT)
        try:
            yield from steps
        finally:
            if not self.cluster_state.caller_paused:
                self._order(gate="open")
        yield from self._barrier.until_confirmed("continue")

    def _close_gate(self, mode: PauseMode, drain_timeout: float) -> Steps:
        before = self.cluster_state.gate
        try:
            if before in PAUSE_MODES:
                mode = max(mode, before, key=PAUSE_MODES.index)
            elif mode == "drain":
                self._order(gate="draining")
                yield from self._barrier.until(
                    lambda record: record.status.drained or self._escalation() != "drain", "drain", drain_timeout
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
        joiners = membership.joiners(self.cluster_state)
        source = membership.donor(self.cluster_state) if self.cluster_state.launched else None
        self._effects += [
            Join(record.id, source.id if source else None, self.cluster_state.version) for record in joiners
        ]
        deadline = membership.now + JOIN_TIMEOUT
        # Losing the source ends nothing by itself: a joiner may have all that is left of the weights by then.
        while membership.now < deadline and any(record in joiners for record in membership.lacking(self.cluster_state)):
            yield
        for record in joiners:
            if record in membership.active(self.cluster_state) and record not in membership.holders(self.cluster_state):
                record.join_error = record.join_error or "the weights did not arrive"
                if source:  # one of its writes may yet land, so the joiner starts afresh
                    self._order(evicted=self.cluster_state.evicted | {record.id.name: record.id.incarnation})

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
        reviewed = self.membership.review(self.cluster_state)
        if reviewed != self.cluster_state:
            self.cluster_state = reviewed
            self._order()
        self._effects += map(Kill, self.membership.take_kills(self.cluster_state))

    def _order(self, **changes: Any) -> None:
        cluster_state = replace(self.cluster_state, **changes)
        self.cluster_state = replace(cluster_state, serial=(self.term, cluster_state.serial[1] + 1))
