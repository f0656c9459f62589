"""One term of the controller, driven as the controller actor drives it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial

from pdray.core.controller.coordinator import Coordinator, Join, Kill, Operation
from pdray.protocol.cluster import ClusterState, NodeId, NodeResources, Report, View
from pdray.protocol.errors import EngineUnavailableError, PdrayError, WeightUpdateError
from pdray.sim import model
from pdray.sim.actors import Actors
from pdray.sim.clock import Process, Script
from pdray.sim.node_process import HEARTBEAT_SECONDS, NodeProcess
from pdray.sim.world import World

_RETRY_SECONDS = 0.25

Task = Generator[None, None, None]
"""A coroutine of the controller's, which yields whenever it must wait."""


@dataclass
class ControlCall:
    """A caller's side of a task."""

    done: bool = False
    error: PdrayError | None = None


class ControllerProcess(Process):
    def __init__(self, world: World, actors: Actors, publish: Callable[[Process, View], None]) -> None:
        super().__init__(world.clock, "controller")
        roles = {name: node.role for name, node in actors.nodes.items()}
        node_resources = {name: NodeResources(role) for name, role in roles.items()}
        self.coordinator = Coordinator(
            roles, node_resources, term=next(world.numbers), node_timeout=world.setup.node_timeout
        )
        self.reports: dict[str, Report] = {}
        self.view = View()
        self.is_updating = False
        self._world, self._actors, self._publish = world, actors, publish
        self._tasks: list[tuple[Task, ControlCall]] = []
        self._watched: set[str] = set()
        self._announced = ClusterState()
        self._advanced_at = world.clock.now
        self._advance_is_due = False
        actors.on_death = self._on_death
        self.spawn(self._keep_time())

    def kill(self) -> None:
        super().kill()
        for _, call in self._tasks:
            call.done, call.error = True, EngineUnavailableError("the controller died")

    def start(self, task: Task, call: ControlCall) -> None:
        self._tasks.append((task, call))
        self._advance_soon()

    def finish(self, operation: Operation) -> Task:
        self._advance_soon()
        while not operation.done:
            yield
        if operation.error:
            raise operation.error

    def on_nodes(self, nodes: list[NodeId], work: Callable[[NodeProcess], object]) -> Task:
        """Has each node do some slow work on its weights, for as long as they all stay sound."""
        membership, network = self.coordinator.membership, self._world.network
        waiting, errors = list(nodes), list[WeightUpdateError]()

        def do(node: NodeProcess) -> None:
            try:
                work(node)
            except WeightUpdateError as error:
                errors.append(error)
            network.send_in_order(node, self, partial(answer, node.id))

        def answer(node: NodeId) -> None:
            waiting.remove(node)
            self._advance_soon()

        for node in self._actors.nodes.values():
            if node.id in nodes:
                network.send_in_order(self, node, partial(do, node))
        while waiting:
            for lost in waiting:
                record = membership.records.get(lost.name)
                if record is None or record.id != lost or membership.fault(record):
                    raise WeightUpdateError(f"{lost.name} was lost")
            yield
        if errors:
            raise errors[0]

    def _keep_time(self) -> Script:
        while True:
            self._advance_soon()
            yield HEARTBEAT_SECONDS / 2
            self._advance_soon()
            yield HEARTBEAT_SECONDS / 2
            if self.coordinator.recovered:
                self._publish(self, self._view_with_loads())

    def _view_with_loads(self) -> View:
        return self.coordinator.view({name: report.counters.load for name, report in self.reports.items()})

    def _watch(self, name: str) -> None:
        node, network = self._actors.nodes.get(name), self._world.network
        if node is None or not node.alive:
            self._on_gone(name)
            return

        def send_report(report: Report) -> None:
            network.send_in_order(node, self, partial(self._on_report, node, report))

        def enlist() -> None:
            node.enlist(self.coordinator.term, send_report)
            network.send_in_order(node, self, partial(self.coordinator.recall, name, node.cluster_state))
            send_report(node.report())

        network.send_in_order(self, node, enlist)

    def _on_death(self, node: NodeProcess) -> None:
        self._world.network.send_in_order(node, self, partial(self._on_gone, node.name))

    def _on_gone(self, name: str) -> None:
        if record := self.coordinator.membership.records.get(name):
            record.gone = True
            self._advance_soon()
        self.after(_RETRY_SECONDS, partial(self._watched.discard, name))

    def _on_report(self, node: NodeProcess, report: Report) -> None:
        coordinator, previous = self.coordinator, self.reports.get(node.name)
        self.reports[node.name] = report
        coordinator.membership.on_report(report)
        if previous is None or previous.id != report.id or previous.status != report.status:
            self._advance_soon()
        if coordinator.recovered and report.status.serial < coordinator.cluster_state.serial:
            self._send_state(node)

    def _send_state(self, node: NodeProcess) -> None:
        self._world.network.send(self, node, partial(node.obey, self.coordinator.cluster_state))

    def _advance_soon(self) -> None:
        if not self._advance_is_due:
            self._advance_is_due = True
            self.after(0.001, self._advance)

    def _advance(self) -> None:
        coordinator, now = self.coordinator, self._world.clock.now
        elapsed, self._advanced_at, self._advance_is_due = now - self._advanced_at, now, False
        for name in coordinator.membership.records:
            if name not in self._watched:
                self._watched.add(name)
                self._watch(name)
        for effect in coordinator.advance(elapsed):
            match effect:
                case Kill(node):
                    self._replace(node)
                case Join():
                    self._tasks.append((self._join(effect), ControlCall()))
        if coordinator.recovered and coordinator.cluster_state is not self._announced:
            self._announce(coordinator.cluster_state)
        self._tasks = [(task, call) for task, call in self._tasks if not _proceed(task, call)]
        if coordinator.recovered and (view := coordinator.view({})) != self.view:
            self.view = view
            self._publish(self, self._view_with_loads())

    def _announce(self, cluster_state: ClusterState) -> None:
        history, epoch = self._world.history, cluster_state.version.epoch
        assert epoch >= history.confirmed_epoch, "the cluster went back to older weights"
        if epoch and history.weights.get(epoch) != int(cluster_state.update_id):
            history.weights[epoch] = int(cluster_state.update_id)
            history.clean_epochs.discard(epoch)  # of a commit that no node heard of
            if cluster_state.gate != "in_place":
                history.clean_epochs.add(epoch)
        self._announced = cluster_state
        for node in self._actors.nodes.values():
            self._send_state(node)

    def _replace(self, victim: NodeId) -> None:
        node, record = self._actors.nodes.get(victim.name), self.coordinator.membership.records[victim.name]
        if node and node.id == victim and node.alive:
            version = self.coordinator.cluster_state.version
            is_current = record.status.version is not None and record.status.version.epoch == version.epoch
            world = self._world
            excused = node.is_suspect or node in world.network.cut_off or victim in world.fabric.stalled_writers
            assert excused or not is_current, f"{victim} was evicted though nothing was wrong with it"
        # Ray kills by name, so this may hit a successor.
        self._world.outside.after(0.005, partial(self._actors.kill, victim.name))

    def _join(self, join: Join) -> Task:
        node, source, version = join
        weights: list[int | None] = [model.LAUNCH_WEIGHTS]
        try:
            if source:
                yield from self.on_nodes([node], lambda joiner: joiner.stage(None))
                yield from self.on_nodes([source], lambda holder: weights.append(holder.weights))
            yield from self.on_nodes([node], lambda joiner: joiner.install(weights[-1], version))
        except WeightUpdateError as error:
            if (record := self.coordinator.membership.records.get(node.name)) and record.id == node:
                record.join_error = str(error)


def _proceed(task: Task, call: ControlCall) -> bool:
    try:
        next(task)
    except StopIteration:
        call.done = True
    except PdrayError as error:
        call.done, call.error = True, error
    return call.done
