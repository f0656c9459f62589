"""What the parts of a node know of the world outside it."""

from dataclasses import dataclass, field

from pdray.core.node.journal import Journal
from pdray.policies.handoff import HandoffPolicy
from pdray.policies.speculation import FREE_ROWS
from pdray.protocol.cluster import PAUSE_MODES, ClusterState, Endpoint, Member, NodeId, Role
from pdray.protocol.events import Effect
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.requests import Version


@dataclass(frozen=True, kw_only=True)
class NodeConfig:
    id: NodeId
    role: Role
    geometry: PoolGeometry  # of each data-parallel rank
    max_sequences: int  # on each of those
    num_dp_ranks: int = 1
    chunk_tokens: int
    max_steps_in_flight: int
    handoff: HandoffPolicy = field(default_factory=HandoffPolicy)
    max_queued_requests: int = 4096  # in the whole cluster
    prefill_decode_interval: int = 0
    interval_chunked_only: bool = False
    episode_kv_versions: int = 0
    speculation: bool = False
    free_rows: int = FREE_ROWS["cpu"]
    stall_timeout: float = 8.0
    look_up_tokens_per_turn: int = 1 << 19


@dataclass
class Context:
    """Only the node writes these fields. Its parts read them, and add to the effects and the journal."""

    config: NodeConfig
    endpoint: Endpoint
    cluster_state: ClusterState = field(default_factory=ClusterState)
    version: Version = field(default_factory=Version)  # of the weights that the node holds
    is_member: bool = False
    has_memory: bool = True
    now: float = 0.0
    unpaused_time: float = 0.0  # stands still while the gate is closed
    effects: list[Effect] = field(default_factory=list)
    journal: Journal = field(default_factory=Journal)

    @property
    def gate_is_open(self) -> bool:
        cluster_state = self.cluster_state
        is_ready = self.is_member and self.has_memory and self.version == cluster_state.version
        return is_ready and cluster_state.gate not in PAUSE_MODES

    def members(self, role: Role) -> list[Member]:
        """Those that take new work."""
        leaving = self.cluster_state.leaving
        return [
            member for member in self.cluster_state.members if member.role == role and member.id.name not in leaving
        ]
