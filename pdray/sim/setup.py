"""What kind of cluster is simulated."""

from dataclasses import dataclass
from typing import Literal

from pdray.core.node.context import NodeConfig
from pdray.policies.balancing import MovePolicy
from pdray.policies.handoff import HandoffPolicy
from pdray.policies.speculation import FREE_ROWS
from pdray.protocol.cluster import NodeId, Role
from pdray.protocol.geometry import PoolGeometry

# Shorter than production's, in the same order, since a run costs as much as the time that it covers.
HANDOFF = HandoffPolicy(min_tokens=16, credits=4, write_timeout=6, fence_timeout=10, silence_timeout=15)
MOVES = MovePolicy()


@dataclass(frozen=True, kw_only=True)
class Setup:
    prefill: int = 1
    decode: int = 1
    transport: Literal["direct", "tcp", "mixed"] = "direct"  # mixed spreads the nodes over two machines
    num_pages: int = 32
    num_host_pages: int = 0
    num_states: int = 0  # any make it a model with recurrent layers
    num_host_states: int = 0
    num_dp_ranks: int = 1
    max_sequences: int = 8
    chunk_tokens: int = 32
    steps_in_flight: int = 1
    handoff: HandoffPolicy = HANDOFF
    moves: MovePolicy = MOVES
    max_queued_requests: int = 256
    prefill_decode_interval: int = 0
    interval_chunked_only: bool = False
    look_up_tokens_per_turn: int = NodeConfig.look_up_tokens_per_turn
    episode_kv_versions: int = 0
    speculation: bool = False
    start_asleep: bool = False
    load_weights: bool = True
    node_timeout: float = 4.0
    step_seconds: float = 0.02
    draft_seconds: float = 0.0  # that each adds to its step
    longest_delay: float = 0.0  # of the one message in ten that is held up
    duplication: float = 0.0  # the share of messages that arrive twice

    @property
    def geometry(self) -> PoolGeometry:
        return PoolGeometry(
            self.num_pages,
            page_bytes=1,
            num_scratch_pages=0,
            num_host_pages=self.num_host_pages,
            num_states=self.num_states,
            state_bytes=2 if self.num_states else 0,
            num_host_states=self.num_host_states,
        )

    def node_config(self, node: NodeId, role: Role) -> NodeConfig:
        return NodeConfig(
            id=node,
            role=role,
            geometry=self.geometry,
            num_dp_ranks=self.num_dp_ranks,
            max_sequences=self.max_sequences,
            chunk_tokens=self.chunk_tokens,
            max_steps_in_flight=self.steps_in_flight,
            handoff=self.handoff,
            max_queued_requests=self.max_queued_requests,
            prefill_decode_interval=self.prefill_decode_interval,
            interval_chunked_only=self.interval_chunked_only,
            episode_kv_versions=self.episode_kv_versions,
            speculation=self.speculation,
            free_rows=FREE_ROWS["cuda"],
            stall_timeout=self.node_timeout,
            look_up_tokens_per_turn=self.look_up_tokens_per_turn,
        )
