"""One term of the controller, driven as the controller actor drives it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pdray.core.controller.context import Kill, RunTask
from pdray.core.controller.controller import Controller
from pdray.core.controller.operation import Operation, Steps
from pdray.protocol.cluster import HEARTBEAT_SECONDS, NodeId, NodeResources, Report, View, state_at_launch
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.requests import Version
from pdray.sim.actors import Actors
from pdray.sim.clock import Process, Script
from pdray.sim.node_process import NodeProcess
from pdray.sim.weight_store import TENSORS
from pdray.sim.world import World

_RETRY_SECONDS = 0.25

OnEnd = Callable[[Operation[Any]], None]


class ControllerProcess(Process):
    def __init__(self, world: World, actors: Actors, publish: Callable[[Process, View], None]) -> None:
        super().__init__(world.clock, "controller")
        roles = {name: node.role for name, node in actors.nodes.items()}
        state = world.stored_state or state_at_launch(
            {name: NodeResources(roles[name]) for name in roles},
            Version(),
            start_asleep=world.setup.start_asleep,
            load_weights=world.setup.load_weights,
        )
        self.controller = Controller(
            roles, state, TENSORS, term=next(world.numbers), node_timeout=world.setup.node_timeout
        )
        self.view = View()
        self._world, self._actors, self._publish = world, actors, publish
        self._calls: list[tuple[Operation[Any], OnEnd]] = []
        self._reports: dict[str, Report] = {}
        self._watched: set[str] = set()
        self._advanced_at = world.clock.now
        self._advance_is_due = False
        actors.on_death = self._on_death
        self.spawn(self._keep_time())

    def kill(self) -> None:
        super().kill()
        for operation, on_end in self._calls:
            on_end(operation)

    def start(self, steps: Steps[Any], on_end: OnEnd) -> None:
        self._calls.append((self.controller.start(steps), on_end))
        self._advance_soon()

    def _keep_time(self) -> Script:
        while True:
            self._advance_soon()
            yield HEARTBEAT_SECONDS / 2
            self._advance_soon()
            yield HEARTBEAT_SECONDS / 2
            if self.controller.recovered:
                self._publish(self, self._view_with_loads())

    def _view_with_loads(self) -> View:
        return self.controller.view({name: report.counters.load for name, report in self._reports.items()})

    def _watch(self, name: str) -> None:
        node, network = self._actors.nodes.get(name), self._world.network
        if node is None or not node.alive:
            self._on_gone(name)
            return

        def send_report(report: Report) -> None:
            network.send_in_order(node, self, partial(self._on_report, node, report))

        def enlist() -> None:
            node.enlist(self.controller.term, send_report)
            network.send_in_order(node, self, partial(self.controller.recall, name, node.cluster_state))
            send_report(node.report())

        network.send_in_order(self, node, enlist)

    def _on_death(self, node: NodeProcess) -> None:
        self._world.network.send_in_order(node, self, partial(self._on_gone, node.name))

    def _on_gone(self, name: str) -> None:
        self.controller.on_gone(name)
        self._advance_soon()
        self.after(_RETRY_SECONDS, partial(self._watched.discard, name))

    def _on_report(self, node: NodeProcess, report: Report) -> None:
        controller, previous = self.controller, self._reports.get(node.name)
        self._reports[node.name] = report
        controller.on_report(report)
        if previous is None or previous.id != report.id or previous.status != report.status:
            self._advance_soon()
        if controller.recovered and report.status.serial < controller.state.serial:
            self._send_state(node)

    def _send_state(self, node: NodeProcess) -> None:
        self._world.network.send(self, node, partial(node.obey, self.controller.state))

    def _advance_soon(self) -> None:
        if not self._advance_is_due:
            self._advance_is_due = True
            self.after(0.001, self._advance)

    def _advance(self) -> None:
        controller, world = self.controller, self._world
        elapsed, self._advanced_at, self._advance_is_due = world.clock.now - self._advanced_at, world.clock.now, False
        effects = controller.advance(elapsed)
        for name in controller.membership.records:
            if name not in self._watched:
                self._watched.add(name)
                self._watch(name)
        if controller.recovered and controller.state is not world.stored_state:
            world.stored_state = controller.state
            world.history.on_state(controller.state)
            world.aborts.on_state(controller.state)
            for node in self._actors.nodes.values():
                self._send_state(node)
        for effect in effects:
            match effect:
                case Kill(node_id):
                    self._replace(node_id)
                case RunTask():
                    self._run_task(effect)
        calls, self._calls = self._calls, [call for call in self._calls if not call[0].done]
        for operation, on_end in calls:
            if operation.done:
                on_end(operation)
        if controller.recovered and (view := controller.view({})) != self.view:
            self.view = view
            self._publish(self, self._view_with_loads())

    def _run_task(self, call: RunTask) -> None:
        node, network = self._actors.nodes.get(call.node.name), self._world.network
        if node is None or node.id != call.node:
            return

        def run() -> None:
            reply: list[Any] | WeightUpdateError
            try:
                reply = [node.run_weight_task(self.controller.term, call.task)]
            except WeightUpdateError as error:
                reply = error
            network.send_in_order(node, self, partial(answer, reply))

        def answer(reply: list[Any] | WeightUpdateError) -> None:
            self.controller.on_reply(call.number, reply)
            self._advance_soon()

        network.send_in_order(self, node, run)

    def _replace(self, victim: NodeId) -> None:
        node, world = self._actors.nodes.get(victim.name), self._world
        if node and node.id == victim and node.alive:
            # A node that lacks the weights is replaced only if the node that it needed them from was lost.
            lacks_weights = not self.controller.holders.holds(self.controller.membership.records[victim.name])
            lost_donor = lacks_weights and (node.name in self._orphans() or not self.controller.holders.sound())
            excused = node.is_suspect or node in world.network.cut_off or victim in world.fabric.stalled_writers
            assert excused or lost_donor, f"{victim} was evicted though nothing was wrong with it"
        # Ray kills by name, so this may hit a successor.
        world.outside.after(0.005, partial(self._actors.kill, victim.name))

    def _orphans(self) -> set[str]:
        records = self.controller.membership.records
        return {name for name, record in records.items() if "was lost" in (record.join_error or "")}
