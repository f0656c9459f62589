"""Which nodes are alive and in the cluster, whatever weights they hold."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pdray.core.controller.context import ControllerContext
from pdray.protocol.cluster import Member, NodeId, NodeResources, Report, Role, Status
from pdray.protocol.updates import Writer

_STARTUP_TIMEOUT = 120.0  # importing libraries can hold the interpreter far longer than serving ever does
_KILL_INTERVAL = 30.0


@dataclass(eq=False)
class NodeRecord:
    """What the controller knows of the latest incarnation of one node."""

    id: NodeId
    role: Role
    status: Status = field(default_factory=Status)
    load: int = 0
    pid: int = 0
    heard_at: float = 0.0
    gone: bool = False  # the last call to it failed, as calls to a dead process do
    killed_at: float = -_KILL_INTERVAL
    join_error: str | None = None

    @property
    def writer(self) -> Writer:
        """Its processes, as a node that they write weights to must know them."""
        endpoint = self.status.endpoint
        if endpoint is None:
            return Writer("", self.pid)
        return Writer(endpoint.machine, self.pid, tuple(rank.pid for rank in endpoint.followers))


class Membership:
    def __init__(self, context: ControllerContext, roles: Mapping[str, Role], timeout: float) -> None:
        self.records = {name: NodeRecord(NodeId(name, -1), role) for name, role in roles.items()}
        self.wanted: frozenset[str] | None = None  # the latest resize's names; Ray restarts no other node
        self.timeout = timeout
        self._context = context

    def resize(self, resources: Mapping[str, NodeResources]) -> None:
        self.records = {
            name: self.records.get(name) or NodeRecord(NodeId(name, -1), own.role, heard_at=self._context.now)
            for name, own in resources.items()
        }

    def adopt(self) -> None:
        """Takes a node that has not answered a new controller to be as the state has it, until it proves silent."""
        state = self._context.state
        self.resize(state.node_resources)
        members = {member.id.name: member for member in state.members}
        for name, record in self.records.items():
            if record.id.incarnation >= 0:
                continue
            if member := members.get(name):
                record.id, record.status = member.id, Status("serving", version=state.version, endpoint=member.endpoint)
            elif state.launched:
                # It may have been evicted and not yet killed, or have joined under a state that only it received.
                record.id, record.status = NodeId(name, state.evicted.get(name, -1)), Status("joining")

    def on_report(self, report: Report) -> None:
        if (record := self.records.get(report.id.name)) is None:
            return
        if report.id.incarnation > record.id.incarnation:
            record = self.records[report.id.name] = NodeRecord(report.id, report.role)
        if report.id == record.id:
            record.status, record.load, record.pid = report.status, report.counters.load, report.pid
            record.heard_at, record.gone = self._context.now, False

    def fault(self, record: NodeRecord) -> str | None:
        if record.status.error:
            return record.status.error
        if record.gone:
            return "its process has gone"
        timeout = _STARTUP_TIMEOUT if record.status.state == "starting" else self.timeout
        return f"silent for over {timeout:g} s" if self._context.now - record.heard_at > timeout else None

    def loss(self, node: NodeId) -> str | None:
        """Why this incarnation can no longer be counted on, if it cannot."""
        record = self.records.get(node.name)
        if record is None or record.id != node:
            return "it was removed" if record is None else "its process has gone"
        return self.fault(record) or ("it was evicted" if self._context.state.is_evicted(node) else None)

    def is_member(self, record: NodeRecord) -> bool:
        return any(member.id == record.id for member in self._context.state.members)

    def active(self) -> list[NodeRecord]:
        """The nodes whose loops run, and whose word a barrier therefore needs."""
        is_evicted = self._context.state.is_evicted
        return [each for each in self.records.values() if each.status.state != "starting" and not is_evicted(each.id)]

    def starting(self) -> list[NodeRecord]:
        """The nodes that may be allocating memory for a state that is no longer in force."""
        is_evicted = self._context.state.is_evicted
        return [each for each in self.records.values() if each.status.state == "starting" and not is_evicted(each.id)]

    def sound(self) -> list[NodeRecord]:
        return [record for record in self.active() if not self.fault(record)]

    def unfit(self) -> list[NodeRecord]:
        """Those that have a fault, or a write that will not end."""
        stuck = {writer for record in self.active() for writer in record.status.stuck_writers}
        return [record for record in self.records.values() if self.fault(record) or record.id in stuck]

    def review(self, *, admit: Collection[NodeRecord] = (), evict: Collection[NodeRecord] = ()) -> None:
        """Publishes the membership that the latest reports call for. A member stays one until it is evicted."""
        state, records = self._context.state, self.records
        dead = state.dead | {name: max(self._last_dead(records[name]), state.dead.get(name, -1)) for name in records}
        evicted = {name: max(incarnation, state.evicted.get(name, -1)) for name, incarnation in dead.items()}
        evicted |= {record.id.name: max(record.id.incarnation, evicted[record.id.name]) for record in evict}
        admitted = {member.id for member in state.members} | {record.id for record in admit}
        members = tuple(
            Member(record.id, record.role, record.status.endpoint)
            for name, record in records.items()
            if record.id in admitted and record.id.incarnation > evicted[name] and record.status.endpoint
        )
        launched = state.launched or state.version.epoch > 0 or len(members) == len(records)
        if (members, evicted, dead, launched) != (state.members, state.evicted, state.dead, state.launched):
            self._context.publish(members=members, evicted=evicted, dead=dead, launched=launched)

    def dying(self) -> list[NodeRecord]:
        """Evicted nodes whose processes may still run."""
        state, records = self._context.state, self.records.values()
        return [each for each in records if state.launched and state.is_evicted(each.id) and self._may_run(each)]

    def take_victims(self) -> list[NodeRecord]:
        """The nodes to kill now."""
        state, now = self._context.state, self._context.now
        victims = [record for record in self.dying() if now - record.killed_at >= _KILL_INTERVAL]
        victims += [each for each in self.records.values() if state.is_evicted(each.id) and self._successor_hangs(each)]
        for record in victims:
            record.killed_at = now
        return victims

    def _last_dead(self, record: NodeRecord) -> int:
        """A failed call alone proves no death. A successor does, and so does a kill for good before it."""
        removed = self.wanted is not None and record.id.name not in self.wanted
        return record.id.incarnation if removed and record.gone else record.id.incarnation - 1

    def _successor_hangs(self, record: NodeRecord) -> bool:
        return record.gone and self._context.now - max(record.heard_at, record.killed_at) > _STARTUP_TIMEOUT

    def _may_run(self, record: NodeRecord) -> bool:
        # A node that has been added and never heard from is evicted only in name.
        return not record.gone and (record.id.incarnation >= 0 or self.fault(record) is not None)
