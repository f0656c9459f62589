"""What a step asks of the host, at real models' widths, on the stand-in for a GPU."""

import random

import pytest
from msgspec.structs import replace

from pdray.model.sizing import eager_bytes, graph_bytes
from pdray.protocol.biases import pack_biases
from pdray.protocol.plan import LogprobSpec, RouteRead, Sampling, ScoreRun, StepPlan
from pdray.protocol.shard import Shard
from tests.model.real_shapes import PLAIN, QWEN3_5_35B_A3B, QWEN3_8B, QWEN3_30B_A3B, MetaRunner, step_plan

GREEDY, CUT = Sampling(temperature=0), Sampling(temperature=0.7, top_k=20, top_p=0.9, min_p=0.05)
EVERYTHING = Sampling(
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias=pack_biases([(3, 1.0)]),
    min_new_tokens=9,
    stop_token_ids=frozenset([2]),
    logprob_spec=LogprobSpec(5, (1, 2), with_mask=True),
)
FEW_GRAPHS = {"max_sequences": 2, "max_step_tokens": 64}


@pytest.fixture(scope="module")
def dense():
    return MetaRunner(QWEN3_8B)


@pytest.fixture(scope="module")
def experts():
    return MetaRunner(QWEN3_30B_A3B, max_sequences=16)


@pytest.fixture(scope="module")
def hybrid():
    return MetaRunner(QWEN3_5_35B_A3B, max_sequences=16)


@pytest.mark.parametrize("samplings", [[PLAIN], [GREEDY], [CUT], [PLAIN, GREEDY], [GREEDY, CUT, PLAIN]])
@pytest.mark.parametrize("rows", [1, 3, 100, 256])
def test_decode_step_is_five_calls_with_its_two_replays(dense, rows, samplings):
    step = dense.step(step_plan(rows, samplings=samplings))
    assert (step.launches, step.uploads, step.replays, step.downloads, step.waits) == ([], 2, 2, 1, [])


@pytest.mark.parametrize("rows", [(255, 512), (3, 2), (0, 768), (200, 1, 30, 1, 100)], ids=str)
def test_short_prefill_beside_decodes_costs_no_more(dense, rows):
    step = dense.step(step_plan(*rows, samplings=[CUT, GREEDY], start=4096))
    assert (step.num_calls, step.replays, step.waits) == (5, 2, [])


def test_neither_do_experts_or_recurrent_layers(experts, hybrid):
    for each in experts, hybrid:
        assert [each.step(step_plan(*rows)).num_calls for rows in [(1,), (16,), (15, 700)]] == [5, 5, 5]


def test_sequence_that_arrives_with_its_pages_costs_two_more_calls(dense):
    plan = step_plan(8)
    plan.grants[0] = replace(plan.grants[0], first=0, pages=list(range(100)))
    assert dense.step(plan).num_calls == 7


def test_unusual_settings_leave_only_the_head_eager(dense):
    step = dense.step(step_plan(40, samplings=[EVERYTHING, GREEDY]))
    assert (step.replays, step.waits, step.launches.count("mm")) == (1, [], 1)


def test_grammars_cost_one_more_upload_once_their_graph_is_captured():
    runner, plan = MetaRunner(QWEN3_8B, **FEW_GRAPHS), step_plan(2, samplings=[CUT, GREEDY])
    plan.matchers = {1: 7}
    assert runner.step(plan).compiled == []
    assert runner.gpu.graphs[-1].peak_bytes <= 16 * 2 * QWEN3_8B.vocab_size  # what sizing leaves for the head's
    step = runner.step(plan)
    assert (step.launches, step.uploads, step.replays, step.downloads, step.waits) == ([], 3, 2, 1, [])


def test_long_step_leaves_a_mark_after_each_layer(experts):
    before = experts.runner.num_marks_passed
    assert experts.step(step_plan(0, 8192)).marks == len(QWEN3_30B_A3B.blocks) + 1
    assert experts.runner.num_marks_passed == before + len(QWEN3_30B_A3B.blocks) + 1


def test_start_captures_about_a_hundred_graphs_of_which_a_third_hold_the_layers(dense):
    with_layers = [graph for graph in dense.gpu.graphs if "_rotate_and_store" in graph.launches]
    assert (len(with_layers), len(dense.gpu.graphs)) == (35, 105)


def test_sizing_leaves_room_for_the_graphs_and_for_the_fullest_eager_step(dense, experts, hybrid):
    for each in dense, experts, hybrid:
        config, peaks = each.config, {False: 0, True: 0}
        for graph in each.gpu.graphs:
            is_head = "_rotate_and_store" not in graph.launches
            peaks[is_head] = max(peaks[is_head], graph.peak_bytes)
        assert graph_bytes(config) / 4 < sum(peaks.values()) < graph_bytes(config)
        fullest = each.step(step_plan(config.max_sequences - 1, 8192, samplings=[EVERYTHING]))
        tables = 10 * config.max_sequences * config.spec.vocab_size  # which an earlier step may have made
        assert eager_bytes(config) / 4 < fullest.peak_bytes + tables < eager_bytes(config)


def assert_serves_without_compiling_or_waiting(runner, max_rows, decodes, routes=False, longest=4096):
    rng = random.Random(0)
    counts = [count for count in (1, 2, 7, 8, 15, 16, 17, 127, 128, 129, 254) if count <= max_rows - 2]
    for rows, length in [(rng.choice(counts), length) for length in (1, 16, 127, 1001, 2048, 4096) for _ in range(3)]:
        samplings = rng.sample([PLAIN, GREEDY, CUT, EVERYTHING], 2) if decodes else ()
        plan = step_plan(rows * decodes, min(length, longest), 1, samplings=samplings, start=rng.choice([0, 48]))
        plan.score_runs = [ScoreRun(0, [7] * min(length, 70), LogprobSpec(2))]
        plan.forks, plan.route_reads = [(0, 1), (0, 2)], [RouteRead(0, 0, 1)] * routes
        step = runner.step(plan)
        assert ([variant.key for variant in step.compiled], step.waits) == ([], [])


def test_decode_node_neither_compiles_nor_waits_after_its_start(dense, experts, hybrid):
    assert_serves_without_compiling_or_waiting(dense, 256, decodes=True)
    assert_serves_without_compiling_or_waiting(experts, 16, decodes=True, routes=True)
    assert_serves_without_compiling_or_waiting(hybrid, 16, decodes=True, routes=True)


@pytest.mark.parametrize(
    ("spec", "context_length"), [(QWEN3_30B_A3B, 40_960), (QWEN3_30B_A3B, 100), (QWEN3_5_35B_A3B, 40_960)]
)
def test_prefill_node_neither_compiles_nor_waits_after_its_start(spec, context_length):
    runner = MetaRunner(spec, decodes=False, context_length=context_length)
    assert_serves_without_compiling_or_waiting(runner, 256, decodes=False, routes=True, longest=context_length)
    assert not runner.step(step_plan(0, *[50] * 20, samplings=())).compiled


def kinds_and_widths(collectives):
    return [(name, *((shape[1:], dtype) for shape, dtype in tensors)) for name, *tensors in collectives]


def test_tensor_parallel_ranks_agree_and_a_graph_has_an_eager_steps_collectives():
    ranks = [MetaRunner(QWEN3_30B_A3B, Shard(rank, 4), **FEW_GRAPHS) for rank in (0, 3)]
    assert ranks[0].start.collectives == ranks[1].start.collectives
    replayed, eager = ([rank.step(step_plan(1, length)) for rank in ranks] for length in (20, 200))
    assert (replayed[0].num_calls, eager[0].replays) == (5, 0)
    assert (replayed[0].collectives, eager[0].collectives) == (replayed[1].collectives, eager[1].collectives)
    assert kinds_and_widths(replayed[0].collectives) == kinds_and_widths(eager[0].collectives)
    assert [each[0] for each in eager[0].collectives] == ["allreduce"] * 5 + ["_allgather_base", "broadcast"]


def test_data_parallel_ranks_agree_whatever_each_has_to_do():
    ranks = [MetaRunner(QWEN3_30B_A3B, Shard(rank, 2, data_parallel=True), **FEW_GRAPHS) for rank in range(2)]
    assert ranks[0].start.collectives == ranks[1].start.collectives
    seen = []
    for plans, replays in [
        ((step_plan(2), StepPlan()), [2, 1]),
        ((step_plan(1), step_plan(1, 63)), [2, 2]),
        ((step_plan(1, samplings=[EVERYTHING]), step_plan(0, 9, samplings=())), [1, 1]),
        ((step_plan(1), step_plan(1, 64)), [0, 0]),
        ((StepPlan(), step_plan(0, 3000)), [0, 0]),
    ]:
        for plan in plans:
            plan.most_tokens = max(len(each.token_ids) for each in plans)
        first, second = (rank.step(plan) for rank, plan in zip(ranks, plans, strict=True))
        assert first.collectives == second.collectives
        assert [first.replays, second.replays] == replays
        seen.append(kinds_and_widths(first.collectives))
    assert [each[0] for each in seen[0]] == ["_allgather_base", "_reduce_scatter_base"]
    assert seen == [seen[0]] * len(seen)
