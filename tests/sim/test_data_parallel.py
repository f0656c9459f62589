"""Data-parallel ranks each have their own requests, and step as one."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from pdray.protocol.plan import RowKind
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, request, submit, submit_many


@pytest.mark.parametrize("chunked_only", [False, True])
def test_a_prefill_on_any_rank_holds_prefill_back_on_all_by_the_fixed_cadence(chunked_only):
    setup = Setup(prefill=0, num_dp_ranks=4, prefill_decode_interval=3, interval_chunked_only=chunked_only)
    cluster = Cluster(setup)
    steady = submit(cluster, 0, 4, 200, rank_hint=0)
    cluster.run_until(lambda: steady.tokens)
    prompts = [submit(cluster, 1, 100, 1, rank_hint=1)]
    for topic in range(2, 8):  # each arrives between two steps that carry prefill, and is one whole chunk
        cluster.run_for(0.05)
        prompts.append(submit(cluster, topic, 32, 1, rank_hint=2))
    finish_exactly(cluster, *prompts)

    steps = cluster.nodes["d0"].steps
    ranks_in_prefill = [
        {dp_rank for dp_rank, plan in enumerate(step.plans) if RowKind.PREFILL in plan.kinds} for step in steps
    ]
    prefills = [index for index, ranks in enumerate(ranks_in_prefill) if ranks]
    assert {later - earlier for earlier, later in pairwise(prefills[1:])} == {4}
    assert {1, 2} in ranks_in_prefill and {2} in ranks_in_prefill
    for step in steps:
        most = max(len(plan.token_ids) for plan in step.plans)
        assert [plan.most_tokens for plan in step.plans] == [most] * 4


def test_requests_spread_over_the_ranks_of_both_roles():
    cluster = Cluster(Setup(num_dp_ranks=4))
    finish_exactly(cluster, *submit_many(cluster, range(8), 100, 40))
    assert [2, 2, 2, 2] in [[len(plan.slots) for plan in step.plans] for step in cluster.nodes["d0"].steps]
    assert any(all(plan.slots for plan in step.plans) for step in cluster.nodes["p0"].steps)


def test_a_conversation_returns_to_the_rank_that_holds_it():
    cluster = Cluster(Setup(num_dp_ranks=4))
    firsts = submit_many(cluster, range(4), 60, 21)
    finish_exactly(cluster, *firsts)
    turns = [replace(first.request, prompt=first.request.prompt + first.tokens + [1]) for first in reversed(firsts)]
    finish_exactly(cluster, *(seconds := cluster.client.submit(turns)))
    assert [second.outputs[-1].num_cached_tokens for second in seconds] == [80] * 4


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("num_dp_ranks", [1, 4])
@pytest.mark.parametrize("prompt_tokens", [64, 65, 75])
def test_a_group_computes_its_prompt_once_to_the_last_token(prefill, num_dp_ranks, prompt_tokens):
    cluster = Cluster(Setup(prefill=prefill, num_dp_ranks=num_dp_ranks, max_sequences=16, num_pages=64))
    group = [request(0, prompt_tokens, 3, sample_index=index) for index in range(16)]
    finish_exactly(cluster, *cluster.client.submit(group))
    computed = sum(len(plan.token_ids) for node in cluster.nodes.values() for plan in node.plans)
    assert computed == prompt_tokens - 1 + 16 * 3
