"""Gives the committed weights to the nodes that lack them: new ones, and members that missed a commit."""

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.holders import Holders
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.operation import Operation, Steps
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.events import WeightsInstalled
from pdray.protocol.updates import GrantId, Writer
from pdray.protocol.weight_tasks import WeightStore, task


class Joining:
    """It takes a turn among pauses and commits, so the weights do not change under it."""

    def __init__(self, context: ControllerContext, membership: Membership, holders: Holders, calls: NodeCalls) -> None:
        self._context, self._membership, self._holders, self._calls = context, membership, holders, calls

    def run(self) -> Steps[None]:
        donor = self._holders.donor() if self._context.state.launched else None
        joins = [Operation(self._join(record, donor)) for record in self._holders.joiners()]
        while joins := [join for join in joins if not join.step()]:
            yield

    def _join(self, record: NodeRecord, donor: NodeRecord | None) -> Steps[None]:
        installed = WeightsInstalled(self._context.state.version)
        try:
            if donor:
                yield from self._copy(record, donor, installed)
            else:
                yield from self._calls.ask([record.id], task(WeightStore.load_checkpoint).then(installed))
        except WeightUpdateError as error:
            record.join_error = str(error)
            if donor and not self._membership.loss(record.id):  # a write may yet land, so the node starts afresh
                self._membership.review(evict=[record])
            return
        while not (self._holders.has_installed(record) or self._membership.loss(record.id)):
            yield

    def _copy(self, record: NodeRecord, donor: NodeRecord, installed: WeightsInstalled) -> Steps[None]:
        if donor.status.endpoint is None:
            raise WeightUpdateError(f"{donor.id.name} was lost")
        ask, writer = self._calls.ask, Writer(donor.status.endpoint.machine, donor.pid)
        grant = GrantId(self._context.new_id(), 0)
        yield from ask([record.id], task(WeightStore.open, grant.update_id))
        endpoints = yield from ask([record.id], task(WeightStore.admit, grant, writer))
        yield from ask([donor.id], task(WeightStore.send_to, endpoints[record.id]))
        yield from ask([record.id], task(WeightStore.install_from_peer, grant).then(installed))
