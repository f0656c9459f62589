"""A decode step of models with experts, against the time that reading the chosen experts and the other bytes takes.

It drives a runner directly, with weights drawn in place, which spares checkpoints of 61 and 36 GB.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from transformers import PretrainedConfig

from benchmarks.gpu_figures import Figure, Target, timed
from benchmarks.gpu_floor import copy_bytes_per_second
from benchmarks.gpu_models import HYBRID, SPARSE, runner_config
from benchmarks.gpu_setup import main, scaled
from benchmarks.measuring import median_after_warm_up, seconds
from pdray.model.runner import Runner
from pdray.protocol.geometry import pages_for
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RouteRead, RowKind, Sampling, SlotSetup, StepPlan
from pdray.protocol.quantization import SCALES_SUFFIX
from pdray.protocol.weight_layout import EMBEDDING

BATCHES, CONTEXT, STEPS = (1, 8, 64), scaled(1024), scaled(64)


@torch.inference_mode()
def random_runner(model: PretrainedConfig) -> Runner:
    config = runner_config(model, max(BATCHES), CONTEXT + STEPS)
    runner = Runner(config)
    torch.manual_seed(0)
    for name, tensor in runner.weights.tensors.items():
        if name.endswith(SCALES_SUFFIX):
            tensor.fill_(0.02)
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))
        elif tensor.ndim == 1:
            tensor.fill_(1)
        elif not tensor.is_mkldnn:  # a rehearsal's packed matrices cannot be filled, and stay 0
            # With a small embedding, all tokens would look alike after a few layers and choose the same experts.
            tensor.normal_(std=1 if name == EMBEDDING else 0.02)
    runner.kv.normal_()
    if runner.cache.states is not None:
        runner.cache.states.normal_()
    return runner


def decode(runner: Runner, requests: int) -> None:
    """Like a node, it launches each step before it collects the one before."""
    slots, pages = list(range(requests)), pages_for(CONTEXT + STEPS)
    for step in range(STEPS):
        tokens = [PENDING_TOKEN] * requests if step else slots
        plan = StepPlan(slots=slots, starts=[CONTEXT + step] * requests, counts=[1] * requests, token_ids=tokens)
        plan.sampled_rows, plan.kinds = slots, [RowKind.DECODE] * requests
        plan.states = slots if runner.geometry.num_states else []
        if not step:
            plan.grants = [PageGrant(slot, 0, list(range(slot * pages, (slot + 1) * pages))) for slot in slots]
            plan.setups = [SlotSetup(slot, Sampling(seed=slot), 0, CONTEXT + 1, []) for slot in slots]
        runner.launch(plan)
        if step:
            runner.collect()
    runner.collect()


def experts_per_layer(runner: Runner, requests: int) -> float:
    """How many different experts a layer read in a step of the last `decode`, on average."""
    runner.launch(StepPlan(route_reads=[RouteRead(slot, CONTEXT, CONTEXT + STEPS) for slot in range(requests)]))
    routes = np.frombuffer(b"".join(runner.collect().routes), "<i4").reshape(
        requests, -1, runner.weights.layout.spec.experts_per_token
    )
    return float(np.mean([len(np.unique(chosen)) for chosen in routes.swapaxes(0, 1)]))


def bytes_per_step(runner: Runner, requests: int, experts: float) -> float:
    """The weights that are used, the KV that is read, and the states, which are both read and written."""
    spec, total = runner.weights.layout.spec, 0.0
    for name, tensor in runner.weights.tensors.items():
        share = 0 if name == EMBEDDING else experts / spec.num_experts if ".experts." in name else 1
        total += share * tensor.numel() * tensor.itemsize
    kv_bytes = 2 * spec.num_attention_layers * spec.num_kv_heads * spec.head_dim * runner.kv.itemsize
    return total + requests * ((CONTEXT + STEPS / 2) * kv_bytes + 2 * runner.geometry.state_bytes)


def decode_steps(name: str, model: PretrainedConfig) -> Iterator[Figure]:
    bandwidth, runner = copy_bytes_per_second(), random_runner(model)
    for requests in BATCHES:
        taken = median_after_warm_up(partial(seconds, partial(decode, runner, requests))) / STEPS
        experts = experts_per_layer(runner, requests)
        what = f"{name}, a step at batch {requests}, reading {experts:.0f} experts a layer"
        yield timed(what, taken, bytes_per_step(runner, requests, experts) / bandwidth, Target(0.6))


def qwen3() -> Iterator[Figure]:
    return decode_steps("Qwen3-30B-A3B", SPARSE.config())


def qwen3_5() -> Iterator[Figure]:
    return decode_steps("Qwen3.5-35B-A3B in FP8", HYBRID)


if __name__ == "__main__":
    main(__doc__, qwen3, qwen3_5)
