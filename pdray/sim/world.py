"""What every simulated process shares."""

from collections.abc import Callable
from itertools import count
from random import Random

from pdray.protocol.cluster import ClusterState, NodeId
from pdray.protocol.events import Event
from pdray.protocol.requests import NodeReply
from pdray.protocol.sleep import MEMORY, NOTHING, Tag, Tags
from pdray.sim.abort_audit import AbortAudit
from pdray.sim.clock import Clock, Process
from pdray.sim.fabric import Fabric
from pdray.sim.network import Network
from pdray.sim.oracle import History
from pdray.sim.setup import Setup


class World:
    def __init__(self, setup: Setup, seed: int) -> None:
        self.setup, self.random, self.clock = setup, Random(seed), Clock()
        self.network = Network(self.clock, self.random, setup)
        self.fabric = Fabric(self.clock, self.network)
        self.outside = Process(self.clock, "outside")  # Ray itself, and whoever causes the faults
        self.numbers = count(1)  # for incarnations, terms and weights
        self.nodes: dict[NodeId, tuple[Process, Callable[[Event], None]]] = {}
        self.clients: dict[str, tuple[Process, Callable[[list[NodeReply]], None]]] = {}

        self.stored_state: ClusterState | None = None  # with Ray's head
        self.buffers: dict[str, tuple[Process, dict[tuple[str, int], int]]] = {}  # for staging, by agent
        self.unlent: dict[str, Callable[[], bool]] = {}  # by agent: whether its buffer is in use, with no writer
        self.short_of: dict[str, Tag] = {}  # by node: memory that a wake does not find
        self.checkpoints: dict[str, Callable[[], int]] = {}  # what reading each folder gives

        # What callers have been told, which no process may contradict.
        self.history = History(setup.episode_kv_versions)
        self.aborts = AbortAudit(self.clock)
        # The trainer's memory: a sleep has returned, and nobody has asked to wake.
        self.lent: Tags = MEMORY if setup.start_asleep else NOTHING
        self.paused = False  # a pause has returned, and nobody has asked to continue
