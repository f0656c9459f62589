"""Runners with the widths of real models, on the stand-in for a GPU."""

from msgspec.structs import replace

from pdray.model.quantization_config import fp8_parameters
from pdray.model.runner import Runner
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.layers import Attention, Block, DeltaNet, Experts, Mlp
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RowKind, Sampling, SlotSetup, StepPlan
from pdray.protocol.shard import WHOLE
from tests.model.driver import model_spec, runner_config
from tests.model.meta_gpu import Activity, MetaGpu

# One layer of each kind does all that more of them would.
QWEN3_8B = model_spec(
    vocab_size=151_936,
    context_length=40_960,
    num_layers=1,
    hidden_size=4096,
    intermediate_size=12_288,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    qk_norm=True,
)
_ATTENTION = replace(QWEN3_8B.blocks[0].mixer, num_kv_heads=4)
_EXPERTS = Experts(num_experts=128, per_token=8, size=768, normalize=True)
QWEN3_30B_A3B = replace(
    QWEN3_8B, hidden_size=2048, blocks=(Block(_ATTENTION, Mlp(size=6144)), Block(_ATTENTION, _EXPERTS))
)
_GATED = Attention(num_heads=16, num_kv_heads=2, head_dim=256, qk_norm=True, gated=True)
_DELTA = DeltaNet(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_width=4)
_WITH_SHARED = Experts(num_experts=256, per_token=8, size=512, normalize=True, shared_size=512)
QWEN3_5_35B_A3B = replace(
    QWEN3_30B_A3B,
    vocab_size=248_320,
    blocks=(Block(_DELTA, _WITH_SHARED), Block(_GATED, _WITH_SHARED)),
    norm_offset=1.0,
    rope_frequencies=(1.0,) * 32,
)
PLAIN = Sampling()


def in_fp8(spec: ModelSpec) -> ModelSpec:
    return replace(spec, fp8_parameters=fp8_parameters(spec, {}))


class MetaRunner:
    """With the settings that a GPU node has by default."""

    def __init__(self, spec: ModelSpec, shard=WHOLE, **overrides):
        defaults = {"dtype": "bfloat16", "max_sequences": 256, "max_step_tokens": 8192 + 256, "memory_bytes": 72 << 30}
        self.config = config = runner_config(spec, device="cuda", shard=shard, **(defaults | overrides))
        self.gpu = MetaGpu()
        with self.gpu.watch() as self.start:
            self.runner = Runner(config, group=self.gpu.group(shard.num_ranks) if shard.num_ranks > 1 else None)

    def step(self, plan: StepPlan) -> Activity:
        """What launching it does."""
        if self.config.spec.num_state_heads:
            plan.states = plan.slots
        with self.gpu.watch() as activity:
            self.runner.launch(plan)
            if plan.matchers:
                self.runner.sample(dict.fromkeys(plan.matchers, b"\xff" * (self.config.spec.vocab_size // 8)))
        with self.gpu.watch():
            self.runner.collect()
        return activity


def step_plan(decodes: int, *prefills: int, samplings=(PLAIN,), start=0) -> StepPlan:
    """Every row is granted its pages, and samples if there are `samplings`. The prefills begin at `start`."""
    rows = range(decodes + len(prefills))
    plan = StepPlan(
        slots=list(rows),
        starts=[4 * PAGE_TOKENS] * decodes + [start] * len(prefills),
        counts=[1] * decodes + list(prefills),
        kinds=[RowKind.DECODE] * decodes + [RowKind.PREFILL] * len(prefills),
        token_ids=[PENDING_TOKEN] * decodes + [7] * sum(prefills),
    )
    for slot, first, count in zip(rows, plan.starts, plan.counts, strict=True):
        plan.grants.append(PageGrant(slot, first // PAGE_TOKENS, [slot] * -(-count // PAGE_TOKENS)))
        if samplings:
            plan.setups.append(SlotSetup(slot, samplings[slot % len(samplings)], 0, first + count, [7]))
            plan.sampled_rows.append(slot)
    return plan
