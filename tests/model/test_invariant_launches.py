"""What `deterministic` launches at real models' widths, on the stand-in for a GPU."""

from collections import Counter
from functools import partialmethod

import pytest

from pdray.model.sizing import eager_bytes, graph_bytes
from pdray.protocol.shard import Shard
from tests.model.meta_gpu import MetaGpu
from tests.model.real_shapes import QWEN3_5_35B_A3B, QWEN3_30B_A3B, MetaRunner, in_fp8, step_plan
from tests.model.test_host_share import EVERYTHING, assert_serves_without_compiling_or_waiting

CHOSEN_BY_SHAPE = {"mm", "addmm", "bmm", "attention", "_log_softmax", "mean"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(QWEN3_30B_A3B, id="experts", marks=pytest.mark.long),
        pytest.param(in_fp8(QWEN3_5_35B_A3B), id="hybrid in FP8"),
    ],
)
def runner(request):
    return MetaRunner(request.param, max_sequences=4, deterministic=True)


def test_a_step_of_one_token_has_every_kernel_of_any_other(runner):
    """So no number of tokens has tiles, or an order of sums, of its own."""
    shortest = MetaRunner(runner.config.spec, max_sequences=1, max_step_tokens=1, deterministic=True)
    assert runner.gpu.variants.keys() == shortest.gpu.variants.keys()
    assert_serves_without_compiling_or_waiting(runner, 4, decodes=True, routes=True)


def test_a_graph_has_the_kernels_of_an_eager_step_and_no_product_of_a_librarys(runner):
    def kernels(launches):
        return Counter(name for name in launches if name in {each.name for each in runner.gpu.variants.values()})

    eager = runner.step(step_plan(0, 3000, samplings=())).launches
    assert all(
        kernels(graph.launches) == kernels(eager) for graph in runner.gpu.graphs if "_attend_spans" in graph.launches
    )
    sampled = runner.step(step_plan(2, 3000, samplings=[EVERYTHING])).launches
    assert not CHOSEN_BY_SHAPE & {*sampled, *(name for graph in runner.gpu.graphs for name in graph.launches)}
    assert runner.step(step_plan(3, 100)).num_calls == 5


def test_sizing_leaves_room_for_the_splits(runner):
    assert max(graph.peak_bytes for graph in runner.gpu.graphs) < graph_bytes(runner.config)
    assert runner.step(step_plan(3, 8192, samplings=[EVERYTHING])).peak_bytes < eager_bytes(runner.config)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_nccl_adds_nothing_up_among_more_than_two_ranks(data_parallel, monkeypatch):
    monkeypatch.setattr(MetaGpu, "group", partialmethod(MetaGpu.group, deterministic=True))
    rank = MetaRunner(QWEN3_30B_A3B, Shard(1, 4, data_parallel), max_sequences=1, max_step_tokens=2, deterministic=True)
    assert {each[0] for each in rank.start.collectives} - {"broadcast"} == {"alltoall_base", "_allgather_base"}
