"""Has the nodes pass an update on to each other, so that what a trainer sends does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.membership import Membership
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.operation import Operation, Steps
from pdray.core.controller.update import Update
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import GrantId, Writer
from pdray.protocol.weight_tasks import WeightStore, task

_LEAST_COPIES = 2  # a trainer cannot be asked for its tensors again, so no one node may have the only copy
_MOST_FAILURES = 2  # of writes to one node from living ones


class Relay:
    """Writers write to a few nodes. Once, while none writes, those copy what they have staged to the waiting ones.

    Every node that has it then passes it on, so their number doubles in each round. Each checks what it is given.
    """

    def __init__(
        self, context: ControllerContext, membership: Membership, calls: NodeCalls, grant_numbers: Iterator[int]
    ) -> None:
        self._context, self._membership, self._calls, self._grant_numbers = context, membership, calls, grant_numbers
        self._unreached_at: dict[str, float] = {}  # by node, when a trainer last failed to write to it
        self._may_have_inherited = True  # relays that an earlier controller began, and nobody has seen to their end

    def choose_first_nodes(self, update: Update) -> None:
        """Leaves the others waiting."""
        records, on_machine, ranking = self._membership.records, Counter[str](), {}
        living = [records[node.name] for node in update.nodes if not self._membership.loss(node)]
        # Decode nodes first, as the first of them is the one that no resize removes.
        for record in sorted(living, key=lambda record: record.role != "decode"):
            on_machine[record.writer.machine] += 1
            ranking[record.id] = self._unreached_at.get(record.id.name, -1.0), on_machine[record.writer.machine]
        update.waiting = sorted(ranking, key=ranking.__getitem__)[_LEAST_COPIES:]
        update.nodes = [node for node in update.nodes if node not in update.waiting]

    def note_unreached(self, nodes: Iterable[NodeId]) -> None:
        self._unreached_at |= {node.name: self._context.now for node in nodes}

    def is_due(self, update: Update) -> bool:
        """Whether to relay now, ahead of the commit: all has come, or one more death would lose the update."""
        return bool(update.waiting) and (len(update.nodes) < _LEAST_COPIES or not update.coverage.missing())

    def run(self, update: Update) -> Steps[None]:
        """A node that is lost or cannot be written to drops out. One that refuses the update makes this fail."""
        loss, failed = self._membership.loss, defaultdict[NodeId, list[NodeId]](list)  # each node's sources so far
        while update.waiting:
            if not (sources := [node for node in update.nodes if not loss(node)]):
                raise WeightUpdateError("the update was discarded, as every node that had it was lost")
            copies, idle, targets, update.waiting = [], list(sources), update.waiting, []
            for target in targets:
                untried = [node for node in sources if node not in failed[target]]
                if loss(target) or not untried or sum(not loss(node) for node in failed[target]) >= _MOST_FAILURES:
                    continue
                if source := next((node for node in idle if node in untried), None):
                    idle.remove(source)
                    copies.append(Operation(self._copy(update, source, target, failed[target])))
                else:
                    update.waiting.append(target)
            while [copy for copy in copies if not copy.step()]:
                yield
            for copy in copies:
                copy.result()
            if update.failure:
                raise WeightUpdateError(f"the update was discarded: {update.failure}")

    def end_inherited(self, nodes: list[NodeId]) -> Steps[None]:
        """Or a buffer that was being relayed to as the last controller died is set aside while its source lives."""
        if self._may_have_inherited:
            self._may_have_inherited = False
            yield from self._dismiss(nodes, nodes)

    def _copy(self, update: Update, source: NodeId, target: NodeId, failed: list[NodeId]) -> Steps[None]:
        ask, coverage = self._calls.try_each, update.coverage
        if coverage.is_empty:  # an adapter on the base that the nodes hold, so there is nothing to write
            accept = task(WeightStore.accept, GrantId(update.id, next(self._grant_numbers)), [], update.tied_head)
            accepted = yield from ask([target], accept)
            update.nodes += accepted
            return
        grant, writer = GrantId(update.id, next(self._grant_numbers)), self._as_relay(source)
        if failed:  # the last source's bytes may yet land
            yield from ask([target], task(WeightStore.reopen, update.id))
        if not (endpoints := (yield from ask([target], task(WeightStore.admit, grant, writer)))):
            return
        try:
            yield from self._calls.ask(
                [source], task(WeightStore.relay, update.id, coverage.touched, endpoints[target])
            )
        except WeightUpdateError:
            yield from self._dismiss([source], [target])
            failed.append(source)
            update.waiting.append(target)
        else:
            accepted = yield from ask([target], task(WeightStore.accept, grant, coverage.whole, update.tied_head))
            update.nodes += accepted

    def _dismiss(self, sources: list[NodeId], targets: list[NodeId]) -> Steps[None]:
        """A node does its tasks in order, so one that answers has ended every relay that it was asked for."""
        writers = {node: self._as_relay(node) for node in sources if not self._membership.loss(node)}
        answers = yield from self._calls.try_each(list(writers), task(WeightStore.unfinished_relays))
        unfinished = [agent for ranks in answers.values() for agents in ranks for agent in agents]
        yield from self._calls.try_each(
            targets, task(WeightStore.dismiss_relays, [writers[node] for node in answers], unfinished)
        )

    def _as_relay(self, node: NodeId) -> Writer:
        return replace(self._membership.records[node.name].writer, is_relay=True)
