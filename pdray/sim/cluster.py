"""A whole simulated engine, with the handles by which a scenario uses and disturbs it."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from pdray.core.controller.controller import Controller
from pdray.protocol.cluster import DRAIN_TIMEOUT, PauseMode, Role, View
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import Sampling
from pdray.protocol.requests import Request
from pdray.protocol.sleep import MEMORY, Dropping, Tags
from pdray.sim.actors import Actors
from pdray.sim.client_process import ClientProcess, Stream
from pdray.sim.clock import Process
from pdray.sim.control import ControlCall, ControlCalls
from pdray.sim.controller_process import ControllerProcess
from pdray.sim.fabric import Trap
from pdray.sim.setup import Setup
from pdray.sim.trainer import Story, Trainer
from pdray.sim.world import World

PATIENCE = 300.0


class Cluster:
    """Nodes are named `p0`, `p1`, ... and `d0`, `d1`, ... Time passes only in the methods that run or finish."""

    def __init__(self, setup: Setup, seed: int = 0) -> None:
        self.world = World(setup, seed)
        self._actors = Actors(self.world)
        self.nodes = self._actors.nodes
        for index in range(setup.prefill):
            self._actors.start(f"p{index}", "prefill")
        for index in range(setup.decode):
            self._actors.start(f"d{index}", "decode")
        self.clients: list[ClientProcess] = []
        self.calls: list[ControlCall] = []
        self._control = ControlCalls(self.world, self._actors, self._publish)
        self.client = self.connect()
        self._traps: list[Trap] = []
        self.run_until(self.is_whole)
        self.run_for(0.01)  # for the client to hear of it

    @property
    def now(self) -> float:
        return self.world.clock.now

    @property
    def controller(self) -> ControllerProcess:
        return self._control.process

    @property
    def streams(self) -> list[Stream]:
        return [stream for client in self.clients for stream in client.streams]

    def is_whole(self) -> bool:
        """Whether every node serves, as the controller and the nodes themselves see it."""
        view = self.controller.view
        if not self.controller.alive or not view.healthy or view.problems:
            return False
        serial = self.controller.controller.state.serial
        return all(node.alive and node.status.serial == serial for node in self.nodes.values())

    def run_for(self, seconds: float) -> None:
        self.world.clock.run(seconds, lambda: False)

    def run_until(self, condition: Callable[[], object], within: float = PATIENCE) -> None:
        assert self.world.clock.run(within, condition), f"still waiting after {within:g} s\n{self.describe()}"

    def finish(self, *pending: Stream | ControlCall, within: float = PATIENCE) -> None:
        deadline = self.now + within
        for item in pending:
            self.run_until(partial(getattr, item, "done"), deadline - self.now)

    def connect(self) -> ClientProcess:
        self.clients.append(ClientProcess(self.world, self._control, f"client{len(self.clients)}"))
        return self.clients[-1]

    def pause(self, mode: PauseMode, drain_timeout: float = DRAIN_TIMEOUT) -> ControlCall:
        return self._noted(self._control.pause(mode, drain_timeout))

    def resume(self) -> ControlCall:
        return self._noted(self._control.resume())

    def sleep(self, tags: Tags = MEMORY, dropping: Dropping = "no", mode: PauseMode = "retract") -> ControlCall:
        return self._noted(self._control.sleep(tags, dropping, mode))

    def wake(self, tags: Tags = MEMORY) -> ControlCall:
        return self._noted(self._control.wake(tags))

    def flush_cache(self) -> ControlCall:
        return self._noted(self._control.start(Controller.flush_cache))

    def rename(self, name: str, owner: str | None = None) -> ControlCall:
        return self._noted(self._control.start(lambda controller: controller.rename(name, owner)))

    def trainer(self, weights: int, owner: str | None = None) -> Trainer:
        """For the weights with this number, which must be new."""
        return Trainer(self.world, self._control, weights, owner)

    def train(self, trainer: Trainer, story: Story[None]) -> ControlCall:
        return self._noted(trainer.play(story))

    def update(self, weights: int, mode: PauseMode | None = None) -> ControlCall:
        trainer = self.trainer(weights)
        return self.train(trainer, trainer.update(mode))

    def add_node(self, name: str, role: Role) -> ControlCall:
        return self._noted(self._control.add_node(name, role))

    def remove_node(self, name: str) -> ControlCall:
        return self._noted(self._control.remove_node(name))

    def kill(self, name: str) -> None:
        self._actors.kill(name)

    def kill_controller(self, restart_after: float = 1.0) -> None:
        self._control.kill_controller(restart_after)

    def cut(self, one: str, other: str) -> Callable[[], None]:
        """Returns the function that restores the link."""
        self.nodes[one].is_suspect = self.nodes[other].is_suspect = True
        return self.world.network.cut(one, other)

    def trap_next_write(self, kind: Literal["stall", "fail"]) -> Trap:
        self._traps.append(Trap(kind))
        self.world.fabric.traps.append(self._traps[-1])
        return self._traps[-1]

    def check_ending(self) -> None:
        """Each request has ended, no page is held, and a fresh request succeeds."""
        self.finish(*self.calls, *self.streams)
        self.world.fabric.traps.clear()
        self.run_until(self._is_idle)
        for trap in self._traps:
            trap.release()
        prompt = list(range(min(40, self.world.setup.num_pages * PAGE_TOKENS - 2)))
        [fresh] = self.client.submit([Request(prompt, Sampling(), max_new_tokens=2, wait_for_room=True)])
        self.finish(fresh)
        assert fresh.succeeded, f"a fresh request ended with {fresh.ending}"
        self.run_until(lambda: not self.world.fabric.busy_links and self._is_idle())

    def describe(self) -> str:
        lines = [f"at {self.now:.3f} s, {self.controller.view}"]
        for node in self.nodes.values():
            state = "dead" if not node.alive else "stopped" if node.stopped else node.status.state
            lines.append(f"{node.id} is {state} with {node.counters.pages_in_use} pages: {node.counters.queues}")
        return "\n".join(lines)

    def _is_idle(self) -> bool:
        nodes = self.nodes.values()
        return all(node.counters.is_idle for node in nodes) and self.is_whole()

    def _noted(self, call: ControlCall) -> ControlCall:
        self.calls.append(call)
        return call

    def _publish(self, controller: Process, view: View) -> None:
        for client in self.clients:
            self.world.network.send_in_order(controller, client, partial(client.on_view, view, self.now))
