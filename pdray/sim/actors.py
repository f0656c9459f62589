"""The node processes by name, which restart when they die, as Ray's actors do."""

from collections.abc import Callable
from functools import partial

from pdray.protocol.cluster import Role
from pdray.sim.node_process import NodeProcess
from pdray.sim.world import World


class Actors:
    def __init__(self, world: World) -> None:
        self.nodes: dict[str, NodeProcess] = {}
        self.on_death: Callable[[NodeProcess], None] = lambda node: None
        self._world = world

    def start(self, name: str, role: Role) -> None:
        self.nodes[name] = NodeProcess(self._world, name, role)

    def kill(self, name: str, *, restart: bool = True) -> None:
        node = self.nodes.get(name) if restart else self.nodes.pop(name)
        if node and node.alive:
            node.kill()
            self.on_death(node)
            self._world.outside.after(self._world.random.uniform(0.3, 2.0), partial(self._restart, node))

    def _restart(self, node: NodeProcess) -> None:
        if self.nodes.get(node.name) is node:
            self.start(node.name, node.role)
