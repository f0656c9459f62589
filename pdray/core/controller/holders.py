"""Which nodes hold the committed weights."""

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.membership import Membership, NodeRecord


class Holders:
    """A member that lacks the weights runs no step, as its own gate stays shut until it has been given them."""

    def __init__(self, context: ControllerContext, membership: Membership) -> None:
        self._context, self._membership = context, membership

    def has_installed(self, record: NodeRecord) -> bool:
        state, version = self._context.state, record.status.version
        return version is not None and version.epoch == state.version.epoch and not state.weights_dropped

    def holds(self, record: NodeRecord) -> bool:
        """A node that has staged the committed update installs it by itself."""
        state = self._context.state
        return self.has_installed(record) or (
            record.status.staged_update == state.update_id and not state.weights_dropped
        )

    def sound(self) -> list[NodeRecord]:
        return [record for record in self._membership.sound() if self.holds(record)]

    def ailing(self) -> list[NodeRecord]:
        """Holders with a fault. They are in the cluster only while they may be all that is left of a training run."""
        membership = self._membership
        return [record for record in membership.active() if self.holds(record) and membership.fault(record)]

    def donor(self) -> NodeRecord | None:
        """A holder that others can copy. One that has only staged the weights would give them the old ones."""
        return next(filter(self.has_installed, self.sound()), None)

    def joiners(self) -> list[NodeRecord]:
        """The sound nodes that lack the weights, if they can be given them now."""
        state, membership = self._context.state, self._membership
        if state.weights_dropped:
            return []
        if not state.launched and len(membership.active()) < len(membership.records):
            return []  # at launch, all read the checkpoint together
        lacking = [record for record in membership.sound() if not (self.holds(record) or record.join_error)]
        # With no donor, the launch checkpoint would silently undo training.
        return lacking if lacking and (self.donor() or not state.version.epoch) else []

    def review(self) -> None:
        """Admits the nodes that hold the weights, or all if those were dropped. Evicts those of no more use."""
        state, membership, holders = self._context.state, self._membership, self.sound()
        unfit = membership.unfit() if state.launched else []
        if state.version.epoch and all(record in unfit for record in holders):
            unfit = [record for record in unfit if not self.holds(record)]
        if not (holders or state.weights_dropped):
            # Nobody can give a member that missed the commit its weights, and its requests must move on.
            unfit += [each for each in membership.active() if membership.is_member(each) and not self.holds(each)]
        for record in filter(self.has_installed, holders):
            record.join_error = None  # a full update has made up for a launch checkpoint that it could not load
        admitted = [record for record in membership.active() if self.holds(record) or state.weights_dropped]
        membership.review(admit=admitted, evict=unfit)
