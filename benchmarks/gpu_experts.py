"""Qwen3-30B-A3B's decode step, against the time that reading its chosen experts and its other bytes takes.

It drives a runner directly, with weights drawn in place, which spares a checkpoint of 61 GB.
"""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.gpu_figures import Figure, Target, timed
from benchmarks.gpu_floor import copy_bytes_per_second
from benchmarks.gpu_models import SPARSE, runner_config
from benchmarks.gpu_setup import main, scaled
from benchmarks.measuring import median_after_warm_up, seconds
from pdray.model.runner import Runner
from pdray.protocol.geometry import pages_for
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RouteRead, RowKind, Sampling, SlotSetup, StepPlan
from pdray.protocol.weight_layout import EMBEDDING

BATCHES, CONTEXT, STEPS = (1, 8, 64), scaled(1024), scaled(64)


@torch.inference_mode()
def random_runner() -> Runner:
    runner = Runner(runner_config(SPARSE, max(BATCHES), CONTEXT + STEPS))
    torch.manual_seed(0)
    for name, tensor in runner.weights.tensors.items():
        if tensor.ndim == 1:
            tensor.fill_(1)
        elif not tensor.is_mkldnn:  # a rehearsal's packed matrices cannot be filled, and stay 0
            # With a small embedding, all tokens would look alike after a few layers and choose the same experts.
            tensor.normal_(std=1 if name == EMBEDDING else 0.02)
    runner.kv.normal_()
    return runner


def decode(runner: Runner, requests: int) -> None:
    """Like a node, it launches each step before it collects the one before."""
    slots, pages = list(range(requests)), pages_for(CONTEXT + STEPS)
    for step in range(STEPS):
        tokens = [PENDING_TOKEN] * requests if step else slots
        plan = StepPlan(slots=slots, starts=[CONTEXT + step] * requests, counts=[1] * requests, token_ids=tokens)
        plan.sampled_rows, plan.kinds = slots, [RowKind.DECODE] * requests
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
    routes = np.frombuffer(b"".join(runner.collect().routes), "<i4").reshape(requests, STEPS * SPARSE.layers, -1)
    return float(np.mean([len(np.unique(chosen)) for chosen in routes.swapaxes(0, 1)]))


def measure(runner: Runner, requests: int, bandwidth: float) -> Figure:
    taken = median_after_warm_up(lambda: seconds(lambda: decode(runner, requests))) / STEPS
    experts = experts_per_layer(runner, requests)
    kv_bytes = requests * (CONTEXT + STEPS / 2) * SPARSE.kv_bytes_per_token
    floor = (SPARSE.bytes_per_step + 2 * SPARSE.layers * experts * SPARSE.mlp_weights + kv_bytes) / bandwidth
    what = f"Qwen3-30B-A3B, a step at batch {requests}, reading {experts:.0f} experts a layer"
    return timed(what, taken, floor, Target(0.6))


def decode_step() -> Iterator[Figure]:
    bandwidth, runner = copy_bytes_per_second(), random_runner()
    return (measure(runner, requests, bandwidth) for requests in BATCHES)


if __name__ == "__main__":
    main(__doc__, decode_step)
