"""A conversation's next turn costs only what is new in it."""

import pytest
from msgspec.structs import replace

from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, submit, submit_many


def next_turn(cluster, earlier, new_tokens):
    prompt = earlier.request.prompt + earlier.tokens + [1] * new_tokens
    return cluster.client.submit([replace(earlier.request, prompt=prompt, max_new_tokens=1)])[0]


@pytest.mark.parametrize("prefill", [0, 1])
def test_only_the_new_part_is_computed(prefill):
    cluster = Cluster(Setup(prefill=prefill))
    finish_exactly(cluster, first := submit(cluster, 0, 32, 97))
    finish_exactly(cluster, next_turn(cluster, first, 40))
    assert sum(len(plan.token_ids) for node in cluster.nodes.values() for plan in node.plans) == 32 + 97 + 40


def test_a_turn_longer_than_the_answer_before_it_is_handed_off_and_only_it_moves():
    cluster = Cluster(Setup())
    finish_exactly(cluster, first := submit(cluster, 0, 32, 33))
    before = cluster.nodes["d0"].counters.kv_bytes_received
    finish_exactly(cluster, next_turn(cluster, first, 80))
    assert cluster.nodes["d0"].counters.kv_bytes_received - before == 80 // 16


def test_it_returns_to_the_node_that_generated_the_answer_though_that_is_busier():
    cluster = Cluster(Setup(prefill=0, decode=2, num_pages=256))
    finish_exactly(cluster, first := submit(cluster, 0, 8, 200))
    submit_many(cluster, range(1, 4), 8, 100)
    cluster.run_for(0.1)
    assert [node.counters.load for node in cluster.nodes.values()] == [2, 1] and cluster.nodes[
        "d0"
    ].counters.steps > 200
    finish_exactly(cluster, second := next_turn(cluster, first, 5))
    assert second.outputs[-1].num_cached_tokens == 192
