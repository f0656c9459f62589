"""A model in FP8 at real widths, on the stand-in for a GPU."""

from dataclasses import replace

import pytest

from pdray.model.sizing import GIB, eager_bytes, size_pool
from pdray.protocol.shard import Shard
from tests.model import test_sizing
from tests.model.real_shapes import QWEN3_8B, QWEN3_30B_A3B, MetaRunner, in_fp8, step_plan


@pytest.mark.parametrize("shard", [Shard(), Shard(3, 4), Shard(1, 2, data_parallel=True)], ids=str)
def test_a_decode_step_is_still_five_calls(shard):
    runner = MetaRunner(in_fp8(QWEN3_30B_A3B), shard, max_sequences=2, max_step_tokens=2)
    plan = step_plan(2)
    plan.most_tokens = 2
    step = runner.step(plan)
    assert (step.num_calls, step.replays, step.waits) == (5, 2, [])
    (layers, *_) = (graph.launches for graph in runner.gpu.graphs if "_project_fp8" in graph.launches)
    assert (layers.count("_project_fp8"), layers.count("_project_by_expert"), layers.count("mm")) == (6, 2, 1)


@pytest.mark.parametrize("context_length", [40_960, 20])
def test_a_prefill_node_neither_compiles_nor_waits_after_its_start(context_length):
    runner = MetaRunner(in_fp8(QWEN3_30B_A3B), decodes=False, context_length=context_length, max_step_tokens=2000)
    for prompts in 1, 2, 10, 38, 39, 99:
        step = runner.step(step_plan(0, *[20] * prompts, samplings=()))
        assert ([variant.key for variant in step.compiled], step.waits) == ([], [])


def test_sizing_leaves_room_for_a_matrix_that_a_long_step_expands():
    runner = MetaRunner(in_fp8(QWEN3_8B), decodes=False, max_step_tokens=800)
    step = runner.step(step_plan(0, 800, samplings=()))
    assert step.launches.count("_expand_fp8") == 4
    assert eager_bytes(runner.config) / 2 < step.peak_bytes < eager_bytes(runner.config)


def test_the_pool_gets_what_both_copies_of_the_weights_give_up():
    config = test_sizing.config(72)
    plain, quantized = size_pool(config), size_pool(replace(config, spec=in_fp8(config.spec)))
    saved, expanded = 36 * 4096 * (6144 + 4096 + 3 * 12_288), 2 * 4096 * 2 * 12_288
    gained = (quantized.num_pages - plain.num_pages) * plain.page_bytes
    assert gained / GIB == pytest.approx((2 * saved - expanded) / GIB, abs=0.01)
