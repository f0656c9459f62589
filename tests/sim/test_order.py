"""A node starts its samples by priority, and then so that a batch ends soon. Nothing starves."""

from dataclasses import replace

import pytest

from pdray.policies.ordering import MOST_PASSES
from pdray.sim.cluster import Cluster
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import finish_exactly, group, queue, request, submit, submit_many, tokens_prefilled


def started(cluster, node="d0"):
    """Each sample's topic, in the order of their first tokens."""
    return [setup.sampling.seed for plan in cluster.nodes[node].plans for setup in plan.setups]


def keep_submitting(cluster, until, make, at_once):
    """Keeps that many samples open, and returns how many it took."""
    sent = []
    while not until.done:
        assert len(sent) < 400, "it starves"
        if sum(not stream.done for stream in sent) < at_once:
            sent += cluster.client.submit([make(len(sent))])
        else:
            cluster.run_for(0.01)
    return len(sent)


def test_one_sample_of_each_group_runs_first_and_then_the_longest_groups():
    cluster = Cluster(Setup(max_sequences=1))
    lengths = {1: 3, 2: 9, 3: 6}
    batch = [sample for topic, length in lengths.items() for sample in group(topic, 4, length, size=3)]
    finish_exactly(cluster, *cluster.client.submit(batch))
    assert started(cluster) == [1, 2, 3, 2, 2, 3, 3, 1, 1]


def test_group_whose_probe_still_runs_goes_before_those_that_have_ended():
    cluster = Cluster(Setup(max_sequences=2))
    finish_exactly(cluster, *cluster.client.submit(group(1, 4, 3, size=2) + group(2, 4, 20, size=2)))
    assert started(cluster) == [1, 2, 2, 1]


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("num_states", [0, 12])
def test_groups_whose_prompts_overflow_the_cache_are_each_prefilled_once(prefill, num_states):
    cluster = Cluster(Setup(prefill=prefill, max_sequences=4, num_pages=40, num_states=num_states))
    batch = [sample for topic in range(16) for sample in group(topic, 65, 4 + topic % 5)]
    finish_exactly(cluster, *cluster.client.submit(batch))
    assert 16 * 64 <= tokens_prefilled(cluster) <= 16 * 65


def test_short_group_is_not_passed_for_ever():
    cluster = Cluster(Setup(max_sequences=2))
    *_, last = cluster.client.submit(group(0, 4, 2))
    assert keep_submitting(cluster, last, lambda count: request(1 + count, 4, 3), at_once=8) < 24


@pytest.mark.parametrize("limit", [4, 256])
@pytest.mark.parametrize("prompt_tokens", [4, 40])
def test_priority_takes_the_next_free_slots(prompt_tokens, limit):
    setup = Setup(max_sequences=2, max_queued_requests=limit, handoff=replace(HANDOFF, credits=1))
    cluster = Cluster(setup)
    rollouts = submit_many(cluster, range(40), prompt_tokens, wait_for_room=True)
    cluster.run_until(lambda: rollouts[0].tokens)
    later = submit(cluster, 102, prompt_tokens, priority=1, wait_for_room=True)
    second = submit(cluster, 101, prompt_tokens, priority=-1, wait_for_room=True)
    first = submit(cluster, 100, prompt_tokens, priority=-2, wait_for_room=True)
    finish_exactly(cluster, *rollouts, later, second, first)
    order = started(cluster)
    if limit == 256:
        assert order[2:4] == [100, 101]
    else:  # they had to wait for room in the queue
        assert {100, 101} < set(order[:8])
    assert order[-1] == 102


def test_priority_orders_the_prefill_nodes_work():
    cluster = Cluster(Setup(num_pages=128, handoff=replace(HANDOFF, credits=8)))
    rollouts = submit_many(cluster, range(6), 200, 1)
    cluster.run_until(lambda: queue(cluster, "p0", "running") == 6)
    finish_exactly(cluster, submit(cluster, 100, 100, 1, priority=-1))
    assert not any(stream.done for stream in rollouts)


@pytest.mark.parametrize(
    "setup",
    [
        Setup(max_sequences=1),
        Setup(max_sequences=1, max_queued_requests=1),
        Setup(num_pages=64, handoff=replace(HANDOFF, credits=8)),
        Setup(num_pages=64, prefill=0),
    ],
    ids=["for a slot", "in the client", "on a prefill node", "for its own prefill"],
)
def test_priority_starves_nothing_that_waits(setup):
    def urgent(count):
        return request(1 + count, 64, 1, priority=-1, wait_for_room=True)

    cluster = Cluster(setup)
    cluster.client.submit([urgent(1000 + count) for count in range(4)])
    patient = submit(cluster, 0, 64, 1, wait_for_room=True)
    assert keep_submitting(cluster, patient, urgent, at_once=6) < 3 * MOST_PASSES


def test_last_in_priority_gives_up_its_pages_though_it_is_the_oldest():
    cluster = Cluster(Setup(num_pages=8))
    oldest = submit(cluster, 1, 10, 100)
    cluster.run_until(lambda: oldest.tokens)
    urgent = submit(cluster, 2, 10, 100, priority=-1)
    finish_exactly(cluster, oldest, urgent)
    assert [stream.outputs[-1].num_retractions for stream in (oldest, urgent)] == [1, 0]


def test_a_sample_that_ends_at_a_stop_string_shows_its_groups_length():
    cluster, lengths = Cluster(Setup(max_sequences=1)), {1: 3, 2: 9, 3: 6}
    streams = cluster.client.submit([sample for topic in lengths for sample in group(topic, 4, 50, size=3)])
    while unfinished := [stream for stream in streams if not stream.done]:
        for stream in unfinished:
            if len(stream.tokens) >= lengths[stream.request.sampling.seed]:
                cluster.client.disconnect(stream, at_stop_string=True)
        cluster.run_for(0.005)
    assert started(cluster) == [1, 2, 3, 2, 2, 3, 3, 1, 1]
