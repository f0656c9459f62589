"""The settings of one runner."""

from dataclasses import dataclass, field

from pdray.protocol.geometry import Device, DType
from pdray.protocol.layers import DeltaNet
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import DraftLimits
from pdray.protocol.shard import Shard


@dataclass(frozen=True)
class RunnerConfig:
    spec: ModelSpec
    device: Device
    dtype: DType
    logits_dtype: DType
    max_sequences: int
    max_step_tokens: int
    context_length: int
    memory_bytes: int  # this rank's whole share of the device
    kv_tokens: int | None  # None sizes the pool from that share
    threads: int
    decodes: bool  # False on a prefill node, which never samples
    host_cache_tokens: int = 0
    recurrent_states: int | None = None  # None sizes these two from the pool and from the host cache
    host_cache_states: int | None = None
    host_memory_bytes: int = 0  # beside a GPU, this rank's share of the host's memory
    shares_device: bool = False  # with a trainer, so the pool gives up no room for staging
    deterministic: bool = False
    speculation: bool = False
    keeps_base: bool = False  # of an adapter, in host memory; it may be as large as the weights
    shard: Shard = field(default_factory=Shard)

    @property
    def draft_limits(self) -> DraftLimits:
        is_recurrent = bool(self.spec.layers(DeltaNet))
        return DraftLimits.of(self.max_sequences, is_recurrent=is_recurrent) if self.speculation else DraftLimits(0, 0)

    @property
    def max_sampled_rows(self) -> int:
        return max(self.max_sequences, self.draft_limits.rows)

    @property
    def has_float32_head(self) -> bool:
        """Whether the head's product leaves its sums in float32, rather than round them as the layers' do."""
        return self.logits_dtype != self.dtype
