"""What a caller can ask of the controller, each with the promise that holds when it returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pdray.core.controller.controller import Controller
from pdray.core.controller.operation import Operation, Steps
from pdray.protocol.cluster import DRAIN_TIMEOUT, NodeResources, PauseMode, Role, View
from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.protocol.events import WritePages
from pdray.protocol.sleep import MEMORY, Dropping, Tags
from pdray.protocol.updates import GrantId
from pdray.sim.actors import Actors
from pdray.sim.clock import Action, Process, Script
from pdray.sim.controller_process import ControllerProcess
from pdray.sim.world import World


@dataclass(eq=False)
class ControlCall:
    """A caller's side of a call."""

    began_at: float
    ended_at: float | None = None
    error: PdrayError | None = None
    value: Any = None
    _waiters: list[Action] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return self.ended_at is not None

    def when_done(self, action: Action) -> None:
        action() if self.done else self._waiters.append(action)

    def end(self, now: float, error: PdrayError | None = None, value: Any = None) -> None:
        if not self.done:
            self.ended_at, self.error, self.value = now, error, value
            for action in self._waiters:
                action()


class ControlCalls:
    """Calls wait for a controller, and fail if it dies under them."""

    def __init__(self, world: World, actors: Actors, publish: Callable[[Process, View], None]) -> None:
        self._world, self._actors = world, actors
        self._new_controller = partial(ControllerProcess, world, actors, publish)
        self.process = self._new_controller()
        self._resumes: list[ControlCall] = []
        self._wakes: list[tuple[Tags, ControlCall]] = []

    def kill_controller(self, restart_after: float) -> None:
        def restart() -> None:
            self.process = self._new_controller()

        if self.process.alive:
            self.process.kill()
            self._world.outside.after(restart_after, restart)

    def start(self, task: Callable[[Controller], Steps[Any]]) -> ControlCall:
        def ask() -> Script:
            while not self.process.alive:
                yield 0.2
            self.process.start(task(self.process.controller), end)

        def end(operation: Operation[Any]) -> None:
            error = operation.error if operation.done else EngineUnavailableError("the controller died")
            call.end(self._world.clock.now, error, None if error else operation.result())

        call = ControlCall(self._world.clock.now)
        self._world.outside.spawn(ask())
        return call

    def renew(self, sender: Process, grant: GrantId, num_sent: int) -> None:
        self._world.network.send(sender, self.process, partial(self.process.controller.renew_write, grant, num_sent))

    def pause(self, mode: PauseMode, drain_timeout: float = DRAIN_TIMEOUT) -> ControlCall:
        return self.start(partial(self._pause, mode, drain_timeout))

    def resume(self, owners: Collection[str] = ()) -> ControlCall:
        self._world.paused = False
        self._resumes.append(self.start(lambda controller: controller.resume(owners)))
        return self._resumes[-1]

    def sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode) -> ControlCall:
        return self.start(partial(self._sleep, tags, dropping, mode))

    def wake(self, tags: Tags) -> ControlCall:
        lent, call = self._world.lent & tags, self.start(lambda controller: controller.wake(tags))
        self._world.lent -= tags
        self._wakes.append((tags, call))
        call.when_done(lambda: self._lend(lent, call.began_at, call) if "cannot wake: " in str(call.error) else None)
        return call

    def add_node(self, name: str, role: Role) -> ControlCall:
        def add(controller: Controller) -> Steps[None]:
            if name not in self._actors.nodes:
                self._actors.start(name, role)
            yield from controller.resize(controller.state.node_resources | {name: NodeResources(role)})

        return self.start(add)

    def remove_node(self, name: str) -> ControlCall:
        def remove(controller: Controller) -> Steps[None]:
            if name in self._actors.nodes:
                yield from controller.drain_nodes(controller.state.node_resources, frozenset([name]))
                self._actors.kill(name, restart=False)
            yield from controller.resize(
                {key: own for key, own in controller.state.node_resources.items() if key != name}
            )

        return self.start(remove)

    def _sleep(self, tags: Tags, dropping: Dropping, mode: PauseMode, controller: Controller) -> Steps[None]:
        asked_at = self._world.clock.now
        yield from controller.sleep(tags, dropping, mode)
        self._lend(tags & MEMORY, asked_at)
        if "weights" in tags and dropping == "yes" and controller.state.weights_dropped:
            assert not any(node.alive and node.weights is not None for node in self._actors.nodes.values()), (
                "not dropped"
            )

    def _lend(self, tags: Tags, since: float, failed_wake: ControlCall | None = None) -> None:
        """The trainer takes this memory, unless another caller may have woken it meanwhile."""
        for woken, call in self._wakes:
            if call is not failed_wake and (call.ended_at is None or call.ended_at >= since):
                tags -= woken
        self._world.lent |= tags
        for node in self._actors.nodes.values():
            assert not node.alive or tags <= node.released, f"{node.id} holds memory that the trainer was given"

    def _pause(self, mode: PauseMode, drain_timeout: float, controller: Controller) -> Steps[None]:
        asked_at = self._world.clock.now
        yield from controller.pause(mode, drain_timeout)
        self._world.aborts.on_pause_returned()
        if any(call.ended_at is None or call.ended_at >= asked_at for call in self._resumes):
            return
        self._world.paused = True
        for node in self._actors.nodes.values():
            assert not (node.alive and node.steps_in_flight), f"a pause returned while {node.id} ran a step"
        for link in self._world.fabric.busy_links:
            writes = any(isinstance(operation, WritePages) for operation in link.queue)
            assert not (writes and link.can_land), f"a pause returned during a write to {link.endpoint.agent}"
