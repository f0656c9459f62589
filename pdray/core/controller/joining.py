"""Gives the committed weights to the nodes that lack them: new ones, and members that missed a commit."""

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.holders import Holders
from pdray.core.controller.membership import Membership, NodeRecord
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.operation import Operation, Steps
from pdray.protocol.digest import node_digest
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.events import WeightsInstalled
from pdray.protocol.updates import GrantId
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
                yield from self._load(record, installed)
        except WeightUpdateError as error:
            record.join_error = str(error)
            if donor and not self._membership.loss(record.id):  # a write may yet land, so the node starts afresh
                self._membership.review(evict=[record])
            return
        while not (self._holders.has_installed(record) or self._membership.loss(record.id)):
            yield

    def _load(self, record: NodeRecord, installed: WeightsInstalled) -> Steps[None]:
        loaded = yield from self._calls.ask([record.id], task(WeightStore.load_checkpoint))
        digest = node_digest(loaded[record.id])
        if self._context.state.launch_digest is None:
            self._context.publish(launch_digest=digest)
        if digest != self._context.state.launch_digest:
            raise WeightUpdateError(
                "the launch checkpoint holds other weights than the engine was launched with: it was saved over, "
                "or differs between hosts. Send a full update, or launch again"
            )
        yield from self._calls.ask([record.id], task(WeightStore.confirm_load).then(installed))

    def _copy(self, record: NodeRecord, donor: NodeRecord, installed: WeightsInstalled) -> Steps[None]:
        if donor.status.endpoint is None:
            raise WeightUpdateError(f"{donor.id.name} was lost")
        ask, grant = self._calls.ask, GrantId(self._context.new_id(), 0)
        yield from ask([record.id], task(WeightStore.open, grant.update_id))
        if self._context.state.has_adapter:
            first = GrantId(grant.update_id, 1)
            endpoints = yield from ask([record.id], task(WeightStore.admit, first, donor.writer))
            sent = yield from ask([donor.id], task(WeightStore.send_base_to, endpoints[record.id]))
            names = sorted({name for rank in sent[donor.id] for name in rank})
            yield from ask([record.id], task(WeightStore.keep_base, first, names))
        endpoints = yield from ask([record.id], task(WeightStore.admit, grant, donor.writer))
        yield from ask([donor.id], task(WeightStore.send_to, endpoints[record.id]))
        yield from ask([record.id], task(WeightStore.install_from_peer, grant).then(installed))
