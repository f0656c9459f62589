"""Which nodes are in the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdray.protocol.cluster import ClusterState, Member, NodeId, NodeResources, Report, Role, Status

_STARTUP_TIMEOUT = 120.0  # importing libraries can hold the interpreter far longer than serving ever does
_KILL_INTERVAL = 30.0


@dataclass(eq=False)
class NodeRecord:
    """A place in the cluster, which one incarnation after another fills."""

    id: NodeId
    role: Role
    status: Status = field(default_factory=Status)
    heard_at: float = 0.0
    gone: bool = False  # the last call to it failed, as calls to a dead process do
    killed_at: float = -_KILL_INTERVAL
    join_error: str | None = None


class Membership:
    def __init__(self, roles: Mapping[str, Role], timeout: float) -> None:
        self.records = {name: NodeRecord(NodeId(name, -1), role) for name, role in roles.items()}
        self.wanted: frozenset[str] | None = None  # the latest resize's names; Ray restarts no other node
        self.now = 0.0
        self.timeout = timeout

    def resize(self, node_resources: Mapping[str, NodeResources]) -> None:
        self.records = {
            name: self.records.get(name) or NodeRecord(NodeId(name, -1), resources.role, heard_at=self.now)
            for name, resources in node_resources.items()
        }

    def adopt(self, cluster_state: ClusterState) -> None:
        """Takes a node that has not answered a new controller to be as the orders left it, until it proves silent."""
        self.resize(cluster_state.node_resources)
        members = {member.id.name: member for member in cluster_state.members}
        for name, record in self.records.items():
            if record.id.incarnation >= 0:
                continue
            if member := members.get(name):
                record.id, record.status = (
                    member.id,
                    Status("serving", version=cluster_state.version, endpoint=member.endpoint),
                )
            elif cluster_state.launched:
                # It may have been evicted and not yet killed, or have joined under orders that only it received.
                record.id, record.status = NodeId(name, cluster_state.evicted.get(name, -1)), Status("joining")

    def on_report(self, report: Report) -> None:
        if (record := self.records.get(report.id.name)) is None:
            return
        if report.id.incarnation > record.id.incarnation:
            record = self.records[report.id.name] = NodeRecord(report.id, report.role)
        if report.id == record.id:
            record.status, record.heard_at, record.gone = report.status, self.now, False

    def fault(self, record: NodeRecord) -> str | None:
        if record.status.error:
            return record.status.error
        if record.gone:
            return "its process has gone"
        timeout = _STARTUP_TIMEOUT if record.status.state == "starting" else self.timeout
        return f"silent for over {timeout:g} s" if self.now - record.heard_at > timeout else None

    def active(self, cluster_state: ClusterState) -> list[NodeRecord]:
        """The nodes whose loops run, and whose word a barrier therefore needs."""
        records = self.records.values()
        return [
            record
            for record in records
            if record.status.state != "starting" and not cluster_state.is_evicted(record.id)
        ]

    def holders(self, cluster_state: ClusterState) -> list[NodeRecord]:
        """The sound nodes that have the committed weights, or have them staged."""
        return [
            record for record in self.active(cluster_state) if _holds(record, cluster_state) and not self.fault(record)
        ]

    def donor(self, cluster_state: ClusterState) -> NodeRecord | None:
        """A holder that joiners can copy. One that has only staged the weights would give them the old ones."""
        return next((record for record in self.holders(cluster_state) if _has_installed(record, cluster_state)), None)

    def lacking(self, cluster_state: ClusterState) -> list[NodeRecord]:
        """The sound nodes that wait for the committed weights."""
        active = self.active(cluster_state)
        return [
            record
            for record in active
            if not (_holds(record, cluster_state) or record.join_error or self.fault(record))
        ]

    def joiners(self, cluster_state: ClusterState) -> list[NodeRecord]:
        """Those that lack the weights, if they can be given them now."""
        if not cluster_state.launched and len(self.active(cluster_state)) < len(self.records):
            return []  # at launch, all read the checkpoint together
        if cluster_state.version.epoch and not self.donor(cluster_state):
            return []  # the launch checkpoint would silently undo training
        return self.lacking(cluster_state)

    def review(self, cluster_state: ClusterState) -> ClusterState:
        """The same orders, with the membership that the latest reports call for."""
        dead = cluster_state.dead | {
            name: max(self._last_dead(record), cluster_state.dead.get(name, -1))
            for name, record in self.records.items()
        }
        evicted = {name: max(incarnation, cluster_state.evicted.get(name, -1)) for name, incarnation in dead.items()}
        were_members = {member.id for member in cluster_state.members}
        stuck = {writer for record in self.active(cluster_state) for writer in record.status.stuck_writers}
        # With no sound holder, a silent one may be all that is left of a training run.
        irreplaceable = cluster_state.version.epoch > 0 and all(
            record.id in stuck for record in self.holders(cluster_state)
        )

        members = []
        for name, record in self.records.items():
            holds, was_member = _holds(record, cluster_state), record.id in were_members
            useless = self.fault(record) or record.id in stuck or (was_member and not holds)
            if cluster_state.launched and useless and not (holds and irreplaceable):
                evicted[name] = max(evicted[name], record.id.incarnation)
            elif holds and record.status.endpoint and record.id.incarnation > evicted[name]:
                members.append(Member(record.id, record.role, record.status.endpoint))
        launched = cluster_state.launched or cluster_state.version.epoch > 0 or len(members) == len(self.records)
        return replace(cluster_state, members=tuple(members), evicted=evicted, dead=dead, launched=launched)

    def dying(self, cluster_state: ClusterState) -> list[NodeRecord]:
        """Evicted nodes whose processes may still run."""
        records = self.records.values()
        return [
            record
            for record in records
            if cluster_state.launched and cluster_state.is_evicted(record.id) and self._may_run(record)
        ]

    def take_kills(self, cluster_state: ClusterState) -> list[NodeId]:
        victims = [record for record in self.dying(cluster_state) if self.now - record.killed_at >= _KILL_INTERVAL]
        victims += [
            record
            for record in self.records.values()
            if cluster_state.is_evicted(record.id) and self._successor_hangs(record)
        ]
        for record in victims:
            record.killed_at = self.now
        return [record.id for record in victims]

    def _last_dead(self, record: NodeRecord) -> int:
        """A failed call alone proves no death. A successor does, and so does a kill for good before it."""
        removed = self.wanted is not None and record.id.name not in self.wanted
        return record.id.incarnation if removed and record.gone else record.id.incarnation - 1

    def _successor_hangs(self, record: NodeRecord) -> bool:
        return record.gone and self.now - max(record.heard_at, record.killed_at) > _STARTUP_TIMEOUT

    def _may_run(self, record: NodeRecord) -> bool:
        # A seat that has been added and never heard from is evicted only in name.
        return not record.gone and (record.id.incarnation >= 0 or self.fault(record) is not None)


def _has_installed(record: NodeRecord, cluster_state: ClusterState) -> bool:
    return record.status.version is not None and record.status.version.epoch == cluster_state.version.epoch


def _holds(record: NodeRecord, cluster_state: ClusterState) -> bool:
    return _has_installed(record, cluster_state) or record.status.staged_update == cluster_state.update_id
