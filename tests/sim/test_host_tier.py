"""Pages that come back from the host tier are the right ones, and their copies obey what steps obey."""

from dataclasses import replace

import pytest

from pdray.protocol.cluster import PAUSE_MODES
from pdray.sim.cluster import Cluster
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import finish_exactly, submit, succeed

with_and_without_prefill = pytest.mark.parametrize("prefill", [0, 1])


def cluster_that_has_evicted_topic_0(**setup):
    cluster = Cluster(Setup(num_pages=10, num_host_pages=64, **setup))
    for topic in range(3):
        finish_exactly(cluster, submit(cluster, topic, 97))
    return cluster


def computed(cluster):
    return sum(len(plan.token_ids) for node in cluster.nodes.values() for plan in node.plans)


@with_and_without_prefill
def test_an_evicted_prompt_is_neither_computed_nor_moved_again(prefill):
    cluster = cluster_that_has_evicted_topic_0(prefill=prefill)
    before, received = computed(cluster), cluster.nodes["d0"].counters.kv_bytes_received
    finish_exactly(cluster, again := submit(cluster, 0, 97))
    assert again.outputs[-1].num_cached_tokens == 96
    assert computed(cluster) - before == 8
    assert cluster.nodes["d0"].counters.kv_bytes_received == received
    cluster.check_ending()


def test_a_long_new_turn_restores_on_both_roles_and_moves_only_what_is_new():
    cluster = cluster_that_has_evicted_topic_0()
    before, received = computed(cluster), cluster.nodes["d0"].counters.kv_bytes_received
    finish_exactly(cluster, submit(cluster, 0, 97 + 48))
    assert computed(cluster) - before == 48 + 8
    assert cluster.nodes["d0"].counters.kv_bytes_received - received == 3
    assert [node.counters.host_pages_loaded for node in cluster.nodes.values()] == [6, 6]


def test_turns_that_wait_for_a_credit_are_restored_once():
    cluster = Cluster(Setup(num_pages=24, num_host_pages=900, max_sequences=8, handoff=replace(HANDOFF, credits=1)))
    for length in 65, 97:
        before = cluster.nodes["d0"].counters.host_pages_loaded
        for ticket in [submit(cluster, topic, length) for topic in range(24)]:
            finish_exactly(cluster, ticket)
    assert 0 < cluster.nodes["d0"].counters.host_pages_loaded - before <= 24 * 4
    cluster.check_ending()


def test_a_long_handoff_is_saved_over_several_decode_steps():
    cluster = Cluster(Setup(num_pages=128, num_host_pages=256, chunk_tokens=512))
    finish_exactly(cluster, submit(cluster, 0, 80 * 16 + 1))
    assert [len(plan.saves) for plan in cluster.nodes["d0"].plans[:3]] == [32, 32, 16]


@with_and_without_prefill
@pytest.mark.parametrize("change", ["update", "flush"])
def test_an_update_or_a_flush_empties_it(prefill, change):
    cluster = cluster_that_has_evicted_topic_0(prefill=prefill)
    succeed(cluster, cluster.update(1, "in_place") if change == "update" else cluster.flush_cache())
    finish_exactly(cluster, again := submit(cluster, 0, 97), weights=int(change == "update"))
    assert again.outputs[-1].num_cached_tokens == 0


@pytest.mark.parametrize("mode", PAUSE_MODES)
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_pause_that_meets_a_load_leaves_no_copy_running_and_no_page_lost(mode, steps_in_flight):
    cluster = cluster_that_has_evicted_topic_0(steps_in_flight=steps_in_flight, step_seconds=0.2)
    submit(cluster, 0, 97 + 48)
    node = cluster.nodes["d0"]
    cluster.run_until(lambda: node.plans[-1].loads)
    succeed(cluster, cluster.pause(mode))
    assert not any(node.steps_in_flight for node in cluster.nodes.values())
    succeed(cluster, cluster.update(1))
    succeed(cluster, cluster.resume())
    cluster.check_ending()


def test_a_conversation_in_use_outlasts_those_that_are_not():
    cluster = Cluster(Setup(prefill=0, num_pages=8, num_host_pages=14))
    for topic in range(1, 6):
        finish_exactly(cluster, again := submit(cluster, 0, 97))
        finish_exactly(cluster, submit(cluster, topic, 97))
    assert again.outputs[-1].num_cached_tokens == 96
