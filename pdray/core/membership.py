"""Which nodes are in the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdray.protocol.cluster import Member, NodeId, Orders, Report, Role, Share, Status

_STARTUP_TIMEOUT = 120.0  # importing libraries can hold the interpreter far longer than serving ever does
_KILL_INTERVAL = 30.0


@dataclass(eq=False)
class Seat:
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
        self.seats = {name: Seat(NodeId(name, -1), role) for name, role in roles.items()}
        self.wanted: frozenset[str] | None = None  # the latest resize's names; Ray restarts no other node
        self.now = 0.0
        self.timeout = timeout

    def resize(self, shares: Mapping[str, Share]) -> None:
        self.seats = {
            name: self.seats.get(name) or Seat(NodeId(name, -1), share.role, heard_at=self.now)
            for name, share in shares.items()
        }

    def adopt(self, orders: Orders) -> None:
        """Takes a node that has not answered a new controller to be as the orders left it, until it proves silent."""
        self.resize(orders.shares)
        members = {member.id.name: member for member in orders.members}
        for name, seat in self.seats.items():
            if seat.id.incarnation >= 0:
                continue
            if member := members.get(name):
                seat.id, seat.status = member.id, Status("serving", version=orders.version, endpoint=member.endpoint)
            elif orders.launched:
                # It may have been evicted and not yet killed, or have joined under orders that only it received.
                seat.id, seat.status = NodeId(name, orders.evicted.get(name, -1)), Status("joining")

    def on_report(self, report: Report) -> None:
        if (seat := self.seats.get(report.id.name)) is None:
            return
        if report.id.incarnation > seat.id.incarnation:
            seat = self.seats[report.id.name] = Seat(report.id, report.role)
        if report.id == seat.id:
            seat.status, seat.heard_at, seat.gone = report.status, self.now, False

    def fault(self, seat: Seat) -> str | None:
        if seat.status.error:
            return seat.status.error
        if seat.gone:
            return "its process has gone"
        timeout = _STARTUP_TIMEOUT if seat.status.state == "starting" else self.timeout
        return f"silent for over {timeout:g} s" if self.now - seat.heard_at > timeout else None

    def active(self, orders: Orders) -> list[Seat]:
        """The nodes whose loops run, and whose word a barrier therefore needs."""
        seats = self.seats.values()
        return [seat for seat in seats if seat.status.state != "starting" and not orders.is_evicted(seat.id)]

    def holders(self, orders: Orders) -> list[Seat]:
        """The sound nodes that have the committed weights, or have them staged."""
        return [seat for seat in self.active(orders) if _holds(seat, orders) and not self.fault(seat)]

    def donor(self, orders: Orders) -> Seat | None:
        """A holder that joiners can copy. One that has only staged the weights would give them the old ones."""
        return next((seat for seat in self.holders(orders) if _has_installed(seat, orders)), None)

    def lacking(self, orders: Orders) -> list[Seat]:
        """The sound nodes that wait for the committed weights."""
        active = self.active(orders)
        return [seat for seat in active if not (_holds(seat, orders) or seat.join_error or self.fault(seat))]

    def joiners(self, orders: Orders) -> list[Seat]:
        """Those that lack the weights, if they can be given them now."""
        if not orders.launched and len(self.active(orders)) < len(self.seats):
            return []  # at launch, all read the checkpoint together
        if orders.version.epoch and not self.donor(orders):
            return []  # the launch checkpoint would silently undo training
        return self.lacking(orders)

    def review(self, orders: Orders) -> Orders:
        """The same orders, with the membership that the latest reports call for."""
        dead = orders.dead | {
            name: max(self._last_dead(seat), orders.dead.get(name, -1)) for name, seat in self.seats.items()
        }
        evicted = {name: max(incarnation, orders.evicted.get(name, -1)) for name, incarnation in dead.items()}
        were_members = {member.id for member in orders.members}
        stuck = {writer for seat in self.active(orders) for writer in seat.status.stuck_writers}
        # With no sound holder, a silent one may be all that is left of a training run.
        irreplaceable = orders.version.epoch > 0 and all(seat.id in stuck for seat in self.holders(orders))

        members = []
        for name, seat in self.seats.items():
            holds, was_member = _holds(seat, orders), seat.id in were_members
            useless = self.fault(seat) or seat.id in stuck or (was_member and not holds)
            if orders.launched and useless and not (holds and irreplaceable):
                evicted[name] = max(evicted[name], seat.id.incarnation)
            elif holds and seat.status.endpoint and seat.id.incarnation > evicted[name]:
                members.append(Member(seat.id, seat.role, seat.status.endpoint))
        launched = orders.launched or orders.version.epoch > 0 or len(members) == len(self.seats)
        return replace(orders, members=tuple(members), evicted=evicted, dead=dead, launched=launched)

    def dying(self, orders: Orders) -> list[Seat]:
        """Evicted nodes whose processes may still run."""
        seats = self.seats.values()
        return [seat for seat in seats if orders.launched and orders.is_evicted(seat.id) and self._may_run(seat)]

    def take_kills(self, orders: Orders) -> list[NodeId]:
        victims = [seat for seat in self.dying(orders) if self.now - seat.killed_at >= _KILL_INTERVAL]
        victims += [seat for seat in self.seats.values() if orders.is_evicted(seat.id) and self._successor_hangs(seat)]
        for seat in victims:
            seat.killed_at = self.now
        return [seat.id for seat in victims]

    def _last_dead(self, seat: Seat) -> int:
        """A failed call alone proves no death. A successor does, and so does a kill for good before it."""
        removed = self.wanted is not None and seat.id.name not in self.wanted
        return seat.id.incarnation if removed and seat.gone else seat.id.incarnation - 1

    def _successor_hangs(self, seat: Seat) -> bool:
        return seat.gone and self.now - max(seat.heard_at, seat.killed_at) > _STARTUP_TIMEOUT

    def _may_run(self, seat: Seat) -> bool:
        # A seat that has been added and never heard from is evicted only in name.
        return not seat.gone and (seat.id.incarnation >= 0 or self.fault(seat) is not None)


def _has_installed(seat: Seat, orders: Orders) -> bool:
    return seat.status.version is not None and seat.status.version.epoch == orders.version.epoch


def _holds(seat: Seat, orders: Orders) -> bool:
    return _has_installed(seat, orders) or seat.status.staged_update == orders.update_id
