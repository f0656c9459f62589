"""What the controller tells the nodes, and what they report back."""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pdray.protocol.aborts import AbortMark
from pdray.protocol.geometry import Device
from pdray.protocol.requests import Version
from pdray.protocol.shard import Shard
from pdray.protocol.sleep import MEMORY, NOTHING, Tags

Role = Literal["prefill", "decode"]
PauseMode = Literal["drain", "in_place", "retract", "abort"]
Gate = Literal["open", "draining"] | PauseMode
NodeState = Literal["starting", "joining", "serving", "draining", "failed"]

PAUSE_MODES: tuple[PauseMode, ...] = ("drain", "in_place", "retract", "abort")
"""From the weakest to the strongest."""

DRAIN_TIMEOUT = 600.0
HEARTBEAT_SECONDS = 1.0

Readings = dict[tuple[str, str, str], list[float]]
"""By metric, node and label: one value, or a histogram's count in each bucket and then its sum."""


class NodeId(NamedTuple):
    """One process. A restarted node keeps its name and gets a higher incarnation."""

    name: str
    incarnation: int


class Endpoint(Struct, frozen=True):
    """Memory that others may write into. Whoever holds this can, so it never leaves Ray."""

    agent: str
    generation: int  # raised each time that the owner closes its agent to shut writers out
    metadata: bytes
    address: int
    device: Device
    device_index: int
    scratch_offset: int  # bytes that belong to no one, for test writes
    scratch_bytes: int
    machine: str
    tcp_only: bool
    ipc_handle: bytes = b""  # CUDA's, with which a process on the same machine can map this memory
    shard: Shard = Shard()
    followers: tuple["Endpoint", ...] = ()  # a node's further ranks, which are on the same machine
    is_open: bool = True
    pid: int = 0  # of the process whose memory it is

    @property
    def ranks(self) -> tuple["Endpoint", ...]:
        return self, *self.followers

    def closed(self) -> "Endpoint":
        """What stands in its place while its memory is released."""
        return replace(self, metadata=b"", ipc_handle=b"", is_open=False)

    @property
    def state_offset(self) -> int:
        """In a KV pool, where the recurrent states begin."""
        return self.scratch_offset + self.scratch_bytes

    def can_copy_directly(self, other: "Endpoint") -> bool:
        """Whether writes between the two may bypass the network, so that closing an agent stops nothing."""
        return self.machine == other.machine and not (self.tcp_only or other.tcp_only)


class NodeResources(Struct, frozen=True):
    """One node's part of the hardware."""

    role: Role
    ray_node: str = ""
    gpu: str | None = None
    threads: int = 1
    memory_bytes: int = 0
    host_memory_bytes: int = 0
    kv_tokens: int | None = None


class Member(Struct, frozen=True):
    id: NodeId
    role: Role
    endpoint: Endpoint


class ClusterState(Struct, frozen=True):
    """The whole state that the controller wants, so a lost or repeated message does no harm.

    Nodes keep the latest, and a new controller starts from the latest that any node has.
    """

    serial: tuple[int, int] = (0, 0)  # the controller's term, then a count
    node_resources: dict[str, NodeResources] = {}  # of every node that there should be, by name
    members: tuple[Member, ...] = ()  # those that take work. One that misses a commit waits until it has the weights
    leaving: frozenset[str] = frozenset()  # these finish what they have, and are sent no more
    evicted: dict[str, int] = {}  # by name: this incarnation and earlier ones are out for good
    dead: dict[str, int] = {}  # by name: this incarnation and earlier ones no longer run
    gate: Gate = "open"
    caller_paused: bool = False
    asleep: Tags = NOTHING
    released: Tags = NOTHING  # the memory that no node may hold
    weights_dropped: bool = False  # no node holds `version`, so nothing is served before the next commit
    open_update: str | None = None  # at the last sleep or wake. What it has staged is kept
    version: Version = Version()
    update_id: str = ""  # the staged update that makes `version`
    has_adapter: bool = False  # one is merged into `version`, so the nodes keep its base
    model_path: str | None = None  # the last folder that weights were read from, other than the launch's
    unfinished: dict[str, str] = {}  # by owner: an update that is open, or lost without its owner's knowledge
    unspanned_epoch: int = 0  # the last that was committed in a drain or abort pause, so no sample runs across it
    last_abort_pause: AbortMark = (0, 0)
    num_flushes: int = 0
    launch_digest: str | None = None  # of what the first node read from the launch checkpoint
    launched: bool = False  # every node has served

    @property
    def holds_gate(self) -> bool:
        """If not, a closed gate belongs to an operation that will reopen it."""
        return self.caller_paused or bool(self.asleep) or self.weights_dropped

    def resources_of(self, node: NodeId) -> NodeResources | None:
        """None until the controller has heard of this incarnation, since a sleep waits for no other."""
        is_known = self.dead.get(node.name, -1) >= node.incarnation - 1
        return self.node_resources.get(node.name) if is_known else None

    def is_applied_by(self, status: "Status") -> bool:
        """Whether a node has made its memory what this state asks for, or has said why it cannot."""
        has_moved = status.released == self.released or status.memory_error is not None
        return has_moved and not (self.weights_dropped and status.version)

    def is_evicted(self, node: NodeId) -> bool:
        return node.incarnation <= self.evicted.get(node.name, -1)

    def is_dead(self, node: NodeId) -> bool:
        return node.incarnation <= self.dead.get(node.name, -1)


def state_at_launch(
    node_resources: dict[str, NodeResources], version: Version, *, start_asleep: bool, load_weights: bool
) -> ClusterState:
    asleep = MEMORY if start_asleep else NOTHING
    state = ClusterState(
        node_resources=node_resources, version=version, asleep=asleep, released=asleep, weights_dropped=not load_weights
    )
    return replace(state, gate="retract") if state.holds_gate else state


class Status(Struct, frozen=True):
    """What the controller waits on. A change is reported at once."""

    state: NodeState = "starting"
    serial: tuple[int, int] = (0, 0)  # of the cluster state in force
    version: Version | None = None
    staged_update: str | None = None
    endpoint: Endpoint | None = None
    quiet: bool = False  # the gate is closed, no step runs and no write is under way
    drained: bool = False  # admission is closed and no admitted request is left
    open_handoffs: int = 0  # counted only while quiet
    stuck_writers: frozenset[NodeId] = frozenset()  # only their death can free this node's pages
    has_links: bool = False  # to other nodes' pools
    released: Tags | None = NOTHING  # None while it frees or takes memory
    memory_error: str | None = None  # why it could not do so for the cluster state in force
    error: str | None = None


class Counters(Struct, frozen=True):
    """What the controller only passes on."""

    steps: int = 0
    pages_in_use: int = 0
    pages_total: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    preemptions: int = 0
    refusals: int = 0
    failed_handoffs: int = 0
    load: int = 0  # requests on a decode node, jobs on a prefill node
    tokens_waiting: int = 0  # of the requests on a decode node that have yet to be given their pages
    queues: dict[str, int] = {}
    oldest_since: dict[str, float] = {}  # by the node's clock, for each queue that is not empty
    cadence_holds: int = 0
    drafts_accepted: int = 0
    drafts_rejected: int = 0
    pages_cached: int = 0
    pages_quarantined: int = 0  # counted in `pages_in_use` too
    host_pages_cached: int = 0
    host_pages_saved: int = 0
    host_pages_loaded: int = 0
    states_in_use: int = 0  # recurrent ones, counted as pages are
    states_total: int = 0
    states_cached: int = 0
    host_states_cached: int = 0
    host_states_saved: int = 0
    host_states_loaded: int = 0

    @property
    def is_idle(self) -> bool:
        return not (self.load or self.pages_in_use or self.states_in_use or self.queues.get("unsent"))


class Report(Struct, frozen=True):
    id: NodeId
    role: Role
    status: Status
    counters: Counters = Counters()
    host: str = ""
    pid: int = 0
    load_progress: float = 0.0
    readings: Readings = {}  # since the process began


class View(Struct, frozen=True):
    """What clients need to know of the cluster."""

    decode_nodes: tuple[NodeId, ...] = ()
    leaving: frozenset[str] = frozenset()
    loads: dict[str, int] = {}
    version: Version = Version()
    model_path: str | None = None
    gate: Gate = "open"
    asleep: Tags = NOTHING
    weights_dropped: bool = False
    last_abort: AbortMark = (0, 0)
    healthy: bool = False
    problems: tuple[str, ...] = ()
