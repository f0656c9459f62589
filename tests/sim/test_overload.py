"""A full cluster answers every request once, stays healthy, and frees what is abandoned."""

from dataclasses import replace
from itertools import pairwise
from math import inf

import pytest
from msgspec import structs

from pdray.policies.backpressure import UNSENT_LEASE_SECONDS
from pdray.protocol.errors import QueueFullError
from pdray.protocol.plan import RowKind
from pdray.sim.client_process import LEASE_SECONDS
from pdray.sim.cluster import Cluster
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import (
    cluster_with_every_queue_filled,
    finish_exactly,
    queue,
    request,
    stall_a_write,
    submit,
    submit_many,
    succeed,
)

LIMITS = {
    "queue": lambda limit: Setup(max_queued_requests=limit),
    "slots": lambda limit: Setup(max_queued_requests=8, max_sequences=limit),
    "pages": lambda limit: Setup(max_queued_requests=8, num_pages=3 * limit),
    "credits": lambda limit: Setup(max_queued_requests=8, handoff=replace(HANDOFF, credits=limit)),
}


def stays_healthy(cluster, seconds):
    nodes = list(cluster.nodes.values())
    assert not cluster.world.clock.run(seconds, lambda: cluster.controller.view.problems)
    assert cluster.controller.view.healthy and all(node.alive for node in nodes)


def test_full_queues_are_healthy_while_a_batch_runs():
    cluster, write = cluster_with_every_queue_filled(node_timeout=2)
    stays_healthy(cluster, 5)
    write.release()
    cluster.check_ending()


def test_full_queues_are_healthy_while_no_batch_runs():
    cluster = Cluster(Setup(node_timeout=2, num_pages=8, handoff=replace(HANDOFF, credits=1)))
    _, write = stall_a_write(cluster, 0)
    submit_many(cluster, range(1, 4))
    submit(cluster, 4, 100)
    stays_healthy(cluster, 5)
    assert not cluster.nodes["d0"].plans
    assert all(queue(cluster, "d0", name) for name in ["waiting", "prealloc", "transfer"])
    write.release()
    cluster.check_ending()


def test_long_prefill_is_healthy():
    cluster = Cluster(Setup(node_timeout=2, step_seconds=3))
    stream = submit(cluster, 1, 100, 1)
    stays_healthy(cluster, 20)
    finish_exactly(cluster, stream)


def test_paused_backlog_is_healthy():
    cluster, write = cluster_with_every_queue_filled()
    write.release()
    succeed(cluster, cluster.pause("in_place"))
    stays_healthy(cluster, 60)
    succeed(cluster, cluster.resume())
    cluster.check_ending()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [1, 4])
@pytest.mark.parametrize("stage", LIMITS)
def test_overflow_ends_each_request_with_its_output_or_one_queue_full_error(stage, limit, stream):
    cluster = Cluster(LIMITS[stage](limit))
    group = request(99, stream=stream)
    for burst in [
        [request(topic, stream=stream) for topic in range(32)],
        [structs.replace(group, sample_index=index) for index in range(32)],
    ]:
        streams = cluster.client.submit(burst)
        cluster.finish(*streams, within=30)
        served = [stream for stream in streams if not isinstance(stream.ending, QueueFullError)]
        assert limit < len(served) < 32
        finish_exactly(cluster, *served)
    cluster.check_ending()


def test_queue_limit_holds_for_the_whole_cluster_while_paused():
    cluster = Cluster(Setup(decode=3, max_queued_requests=7))
    succeed(cluster, cluster.pause("retract"))
    streams = submit_many(cluster, range(20))
    cluster.run_for(1)
    assert sum(not stream.done for stream in streams) == 7
    succeed(cluster, cluster.resume())
    cluster.check_ending()


def test_newcomer_cannot_overfill_the_queue_by_taking_the_slot_of_a_waiting_sibling():
    cluster = Cluster(Setup(max_sequences=3, max_queued_requests=1))
    _, write = stall_a_write(cluster, 1)
    submit_many(cluster, [1, 1, 1])
    cluster.run_for(0.1)
    late = submit(cluster, 2, 4)
    cluster.finish(late)
    assert isinstance(late.ending, QueueFullError)
    write.release()
    cluster.check_ending()


def test_admitted_requests_are_not_refused_for_being_moved_or_retracted():
    cluster = Cluster(Setup(decode=2, max_sequences=2, max_queued_requests=2))
    streams = submit_many(cluster, range(6), 4, 60)
    cluster.run_for(0.2)
    succeed(cluster, cluster.pause("retract"))
    cluster.kill("d0")
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *streams)


@pytest.mark.parametrize("limit", [1, 4, 256])
def test_waiting_for_room_neither_fails_nor_leaks(limit):
    cluster = Cluster(Setup(max_sequences=limit, max_queued_requests=limit))
    at_once = submit_many(cluster, range(16), wait_for_room=True)
    cluster.run_for(0.05)
    for stream in at_once[12:]:
        cluster.client.disconnect(stream)
    finish_exactly(cluster, *at_once[:12])
    for topic in range(16, 32):
        finish_exactly(cluster, submit(cluster, topic, wait_for_room=True), within=0.5)
    cluster.check_ending()


@pytest.mark.parametrize("interval", [0, 2])
@pytest.mark.parametrize("prompt_tokens", [200, 8])
def test_flood_of_local_prompts_neither_starves_decodes_nor_is_starved(prompt_tokens, interval):
    cluster = Cluster(Setup(prefill=0, num_pages=512, max_sequences=32, prefill_decode_interval=interval))
    steady = submit(cluster, 0, 4, 450)
    cluster.run_until(lambda: steady.tokens)
    flood = submit_many(cluster, range(1, 21), prompt_tokens, 1)
    finish_exactly(cluster, *flood)
    plans = cluster.nodes["d0"].plans
    assert all(plan.slots[0] == 0 and 0 in plan.sampled_rows for plan in plans)
    prefills = [index for index, plan in enumerate(plans) if RowKind.PREFILL in plan.kinds]
    assert {later - earlier for earlier, later in pairwise(prefills[1:])} == {interval + 1}


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["d0 waiting", "d0 transfer", "p0 running", "p0 inflight", "d0 running"])
def test_disconnect_at_any_stage_frees_the_only_slot(stage, stream, paused):
    cluster = Cluster(Setup(max_sequences=1))
    submit(cluster, 0, 4, 5)
    abandoned = submit(cluster, 1, 100, 400, stream=stream)
    cluster.run_until(lambda: stage == "d0 waiting" or cluster.streams[0].done)
    cluster.run_until(lambda: queue(cluster, *stage.split()))
    if paused:
        succeed(cluster, cluster.pause("in_place"))
    cluster.client.disconnect(abandoned)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, submit(cluster, 2), within=0.5)
    cluster.check_ending()


def test_dead_client_frees_what_it_held():
    cluster = Cluster(Setup(max_sequences=1, step_seconds=0.1))
    other = cluster.connect()
    cluster.run_for(1)
    [orphan] = other.submit([request(1, 4, 400)])
    cluster.run_until(lambda: orphan.tokens)
    other.kill()
    finish_exactly(cluster, submit(cluster, 2), within=LEASE_SECONDS + 2)


def test_deadline_ends_a_request_with_its_tokens_so_far():
    cluster = Cluster(Setup())
    cluster.finish(stream := submit(cluster, 1, 40, 400, timeout=1), within=1.5)
    assert stream.tokens and "timeout of 1 s" in stream.ending.message
    cluster.check_ending()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_newest_request_is_preempted_when_pages_run_out_and_loses_no_token(steps_in_flight):
    cluster = Cluster(Setup(num_pages=8, steps_in_flight=steps_in_flight))
    streams = submit_many(cluster, range(3), 10, 100)
    finish_exactly(cluster, *streams)
    assert [stream.outputs[-1].num_retractions > 0 for stream in streams] == [False, True, True]
    cluster.check_ending()


def test_repeated_submit_does_not_run_a_request_again():
    cluster = Cluster(Setup(duplication=1.0, max_sequences=1, max_queued_requests=1))
    finish_exactly(cluster, submit(cluster, 1, 4, 0))
    submit_many(cluster, range(3), 4)
    cluster.check_ending()
    assert cluster.nodes["d0"].counters.refusals == 1


def unsent(cluster):
    return sum(node.counters.queues.get("unsent", 0) for node in cluster.nodes.values() if node.alive)


def paused_with_two_backlogs():
    """Each client has 20 samples of 40 tokens, and the nodes have room for 4 in all."""
    cluster = Cluster(Setup(prefill=0, decode=2, max_queued_requests=4))
    succeed(cluster, cluster.pause("in_place"))
    for client in cluster.client, cluster.connect():
        client.submit([request(topic, 40, wait_for_room=True) for topic in range(20)])
    cluster.run_until(lambda: unsent(cluster) == 36, within=3)
    return cluster


def test_nodes_count_the_samples_that_wait_in_every_client_for_as_long_as_they_wait():
    cluster = paused_with_two_backlogs()
    began = cluster.now
    # Each client keeps offering each node one more, and those are in no queue while they travel.
    assert not cluster.world.clock.run(3 * UNSENT_LEASE_SECONDS, lambda: not 32 <= unsent(cluster) <= 36)
    cluster.run_until(lambda: sum(node.counters.tokens_waiting for node in cluster.nodes.values()) == 40 * 40, within=1)
    assert began - 3 < min(node.counters.oldest_since.get("unsent", inf) for node in cluster.nodes.values()) < began
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *cluster.streams)
    assert unsent(cluster) == 0


def test_a_count_of_unsent_samples_goes_with_their_cancellation_or_their_client():
    cluster = paused_with_two_backlogs()
    for stream in cluster.client.streams:
        cluster.client.disconnect(stream)
    cluster.run_until(lambda: unsent(cluster) <= 20, within=0.05)
    cluster.run_until(lambda: unsent(cluster) == 16, within=3)
    cluster.clients[1].kill()
    cluster.run_until(lambda: not unsent(cluster), within=UNSENT_LEASE_SECONDS + 1)


def test_unsent_samples_are_still_counted_when_the_node_that_counted_them_dies_or_the_controller_does():
    cluster = paused_with_two_backlogs()
    [counter] = [name for name in cluster.nodes if queue(cluster, name, "unsent")]
    cluster.kill(counter)
    assert unsent(cluster) == 0
    cluster.run_until(lambda: unsent(cluster) >= 32, within=3)
    cluster.kill_controller(restart_after=2 * UNSENT_LEASE_SECONDS)
    assert not cluster.world.clock.run(2 * UNSENT_LEASE_SECONDS, lambda: not 30 <= unsent(cluster) <= 36)
