"""What a caller can ask of the controller, each with the promise that holds when it returns."""

from pdray.protocol.cluster import PAUSE_MODES, NodeResources, PauseMode, Role
from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.protocol.events import WritePages
from pdray.sim.actors import Actors
from pdray.sim.controller_process import ControllerProcess, Task
from pdray.sim.world import World


class ControlTasks:
    def __init__(self, world: World, actors: Actors) -> None:
        self._world, self._actors = world, actors
        self._num_resumes = 0

    def pause(self, controller: ControllerProcess, mode: PauseMode, drain_timeout: float) -> Task:
        num_resumes = self._num_resumes
        yield from controller.finish(controller.coordinator.pause(mode, drain_timeout))
        if num_resumes != self._num_resumes:
            return
        self._world.paused = True
        for node in self._actors.nodes.values():
            assert not (node.alive and node.steps_in_flight), f"a pause returned while {node.id} ran a step"
        for link in self._world.fabric.busy_links:
            writes = any(isinstance(operation, WritePages) for operation in link.queue)
            assert not (writes and link.can_land), f"a pause returned during a write to {link.endpoint.agent}"

    def resume(self, controller: ControllerProcess) -> Task:
        self._num_resumes += 1
        self._world.paused = False
        yield from controller.finish(controller.coordinator.resume())

    def flush_cache(self, controller: ControllerProcess) -> Task:
        yield from controller.finish(controller.coordinator.flush_cache())

    def rename(self, controller: ControllerProcess, name: str) -> Task:
        yield from controller.finish(controller.coordinator.rename(name))

    def update(self, controller: ControllerProcess, weights: int, mode: PauseMode | None) -> Task:
        while controller.is_updating:
            yield
        controller.is_updating = True
        try:
            yield from self._stage_and_commit(controller, weights, mode)
        finally:
            controller.is_updating = False

    def add(self, controller: ControllerProcess, name: str, role: Role) -> Task:
        coordinator = controller.coordinator
        yield from controller.finish(coordinator.settle())
        if name not in self._actors.nodes:
            self._actors.start(name, role)
        cluster_state = coordinator.cluster_state
        yield from controller.finish(
            coordinator.resize(cluster_state.node_resources | {name: NodeResources(role)}, cluster_state.leaving)
        )

    def remove(self, controller: ControllerProcess, name: str) -> Task:
        coordinator = controller.coordinator
        yield from controller.finish(coordinator.settle())
        yield from controller.finish(coordinator.resize(coordinator.cluster_state.node_resources, frozenset([name])))
        while (report := controller.reports.get(name)) and report.counters.load:
            if coordinator.cluster_state.is_evicted(report.id) or coordinator.cluster_state.gate in PAUSE_MODES:
                break
            yield
        if name in self._actors.nodes:
            if all(record.id.name == name for record in coordinator.membership.holders(coordinator.cluster_state)):
                yield from controller.finish(coordinator.resize(coordinator.cluster_state.node_resources, frozenset()))
                raise EngineUnavailableError("the node that would leave is the last holder of the weights")
            self._actors.kill(name, restart=False)
        node_resources = {
            other: resources for other, resources in coordinator.cluster_state.node_resources.items() if other != name
        }
        yield from controller.finish(coordinator.resize(node_resources, frozenset()))

    def _stage_and_commit(self, controller: ControllerProcess, weights: int, mode: PauseMode | None) -> Task:
        coordinator, membership = controller.coordinator, controller.coordinator.membership
        yield from controller.finish(coordinator.settle())
        sound = [record for record in membership.active(coordinator.cluster_state) if not membership.fault(record)]
        nodes = [record.id for record in membership.holders(coordinator.cluster_state) or sound]
        if not nodes:
            raise EngineUnavailableError("no node is ready to take weights")
        try:
            yield from controller.on_nodes(nodes, lambda node: node.stage(weights))
            yield from controller.on_nodes(nodes, lambda node: node.seal(weights))
            yield from controller.finish(coordinator.commit(str(weights), str(weights), mode, keep_pause=False))
        except PdrayError:
            if coordinator.cluster_state.update_id != str(weights):
                yield from controller.on_nodes(nodes, lambda node: node.stage(None))
            raise
        self._world.history.confirmed_epoch = coordinator.cluster_state.version.epoch
        members = [member.id for member in coordinator.cluster_state.members]
        for node in self._actors.nodes.values():
            assert node.id not in members or node.weights == weights, f"{node.id} serves other weights"
