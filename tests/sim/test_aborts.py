"""Aborts and pauses reach every sample that was asked for, wherever it is, and no later one."""

import pytest

from pdray.protocol.aborts import BY_A_PAUSE, CUT_BY_AN_UPDATE, ON_REQUEST
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, request, submit, submit_many, succeed, versions

SMALL = {"max_sequences": 8, "max_queued_requests": 16, "num_pages": 64}
WAYS = {
    "pause": (lambda cluster: cluster.pause("abort"), BY_A_PAUSE),
    "update": (lambda cluster: cluster.update(1, "abort"), BY_A_PAUSE),
    "all": (lambda cluster: cluster.client.abort_matching(None), ON_REQUEST),
    "rid": (lambda cluster: cluster.client.abort_matching("batch"), ON_REQUEST),
}
in_every_way = pytest.mark.parametrize("way", WAYS)


def batch(client, count=100, new_tokens=100):
    return client.submit([request(topic, 8, new_tokens, rid="batch", wait_for_room=True) for topic in range(count)])


def cluster_with_a_backlog(**setup):
    cluster = Cluster(Setup(**SMALL | setup))
    other = cluster.connect()
    cluster.run_for(1.5)
    streams = batch(other)
    cluster.run_until(lambda: streams[0].tokens)
    return cluster, other, streams


def messages(streams):
    return {stream.ending.message for stream in streams}


@in_every_way
def test_another_clients_backlog_ends_and_its_next_request_does_not(way):
    cluster, other, streams = cluster_with_a_backlog()
    abort, message = WAYS[way]
    succeed(cluster, abort(cluster))
    later = batch(other, 30, 4)
    cluster.finish(*streams, within=0.2)
    assert messages(streams) == {message}
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *later, weights=int(way == "update"))
    cluster.check_ending()


@in_every_way
def test_client_that_hears_late_loses_only_what_it_made_before(way):
    cluster, other, streams = cluster_with_a_backlog()
    other.stop()
    succeed(cluster, WAYS[way][0](cluster))
    cluster.run_for(1)
    later = batch(other, 30, 4)
    other.resume()
    cluster.finish(*streams, within=0.2)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *later, weights=int(way == "update"))


@pytest.mark.parametrize("way", ["pause", "all", "rid"])
def test_samples_end_though_their_only_node_is_lost(way):
    cluster = Cluster(Setup())
    other = cluster.connect()
    cluster.run_for(1.5)
    streams = batch(other, 2)
    cluster.run_for(0.5)
    cluster.kill("d0")
    succeed(cluster, WAYS[way][0](cluster))
    cluster.finish(*streams, within=0.2)
    assert messages(streams) == {WAYS[way][1]} and all(stream.tokens for stream in streams)


def test_abort_pause_outlasts_the_controller_for_a_client_that_had_not_heard():
    cluster, other, streams = cluster_with_a_backlog()
    other.stop()
    succeed(cluster, cluster.pause("abort"))
    cluster.kill_controller()
    cluster.run_for(3)
    other.resume()
    cluster.finish(*streams, within=0.5)


def test_abort_pause_ends_what_a_weaker_pause_held():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.pause("retract"))
    held = submit(cluster, 1)
    cluster.run_for(0.3)
    succeed(cluster, cluster.pause("abort"))
    cluster.finish(held, within=0.2)
    assert held.ending.message == BY_A_PAUSE


def test_abort_does_not_wait_for_a_drain():
    cluster, _, streams = cluster_with_a_backlog()
    drain = cluster.pause("drain")
    cluster.run_for(0.1)
    succeed(cluster, cluster.client.abort_matching(None), drain, within=0.2)
    cluster.finish(*streams, within=0.2)


def test_drain_finishes_what_nodes_had_admitted_and_the_backlog_runs_after_it():
    cluster, _, streams = cluster_with_a_backlog()
    succeed(cluster, cluster.pause("drain"))
    cluster.run_for(0.1)
    finished = [stream for stream in streams if stream.done]
    assert len(finished) == 8 + 16 and not any(stream.tokens for stream in streams if not stream.done)
    succeed(cluster, cluster.update(1))
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *finished)
    finish_exactly(cluster, *(stream for stream in streams if stream not in finished), weights=1)


def test_requests_are_served_while_the_controller_is_stopped():
    cluster = Cluster(Setup(**SMALL))
    cluster.controller.stop()
    finish_exactly(cluster, *batch(cluster.client, 100, 4))


@pytest.mark.parametrize("hears_late", [False, True])
@pytest.mark.parametrize("mode", ["abort", "drain"])
def test_node_that_dies_in_the_pause_gives_no_sample_two_versions(mode, hears_late):
    cluster = Cluster(Setup(decode=2))
    streams = submit_many(cluster, range(4), 8, 60)
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    if hears_late:
        cluster.client.stop()
    pause = cluster.pause(mode)
    cluster.kill("d0")
    succeed(cluster, pause)
    succeed(cluster, cluster.update(1))
    succeed(cluster, cluster.resume())
    cluster.client.resume()
    cluster.check_ending()
    assert all(set(versions(stream)) == {"default"} for stream in streams)
    assert mode == "abort" or messages(streams) == {None, CUT_BY_AN_UPDATE}


def test_sample_whose_node_died_in_a_drain_goes_on_if_the_weights_stay():
    cluster = Cluster(Setup(decode=2))
    streams = submit_many(cluster, range(4), 8, 60)
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    pause = cluster.pause("drain")
    cluster.kill("d0")
    succeed(cluster, pause)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *streams)


def test_update_in_place_within_a_recompute_is_reported_where_it_fell():
    cluster = Cluster(Setup(prefill=0, chunk_tokens=16))
    stream = submit(cluster, 1, 8, 120)
    cluster.run_until(lambda: len(stream.tokens) > 100)
    succeed(cluster, cluster.update(1, "retract"))
    succeed(cluster, cluster.update(2, "in_place"))
    cluster.check_ending()  # the oracle has replayed each token from the spans
    first, recomputed = [output.kv_spans for output in stream.outputs if output.kv_spans]
    assert [span.version.name for span in first + recomputed] == ["default", "1", "2"]
    assert 8 < recomputed[0].end < 100
