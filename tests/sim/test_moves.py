"""Samples move from busy decode nodes to those with room, and no promise notices."""

from math import inf
from statistics import median

import pytest
from msgspec import structs

from benchmarks.tail import SHAPES, simulate
from pdray.policies.balancing import MovePolicy
from pdray.protocol.aborts import BY_A_PAUSE, ON_REQUEST
from pdray.protocol.cluster import PAUSE_MODES
from pdray.protocol.plan import Sampling
from pdray.protocol.requests import Request
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import (
    finish_exactly,
    group,
    queue,
    request,
    submit,
    submit_many,
    succeed,
    tokens_prefilled,
    versions,
)

EAGER = MovePolicy(least_gap=2, long_run=8)


def causes(streams):
    return [cause for stream in streams for _, cause in stream.route if cause]


def cluster_in_a_move(running, delay, **setup):
    """A group has landed on d0, which released some of it `delay` seconds ago."""
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=4 if running else 2, moves=EAGER, **setup))
    streams = cluster.client.submit(group(1, 4, 80 if running else 8, stream=False, rid="x"))
    cluster.run_until(lambda: queue(cluster, "d0", "moving"), within=2)
    cluster.run_for(delay)
    return cluster, streams


at_each_moment = pytest.mark.parametrize("delay", [0, 0.003, 0.006, 0.01])
waiting_or_running = pytest.mark.parametrize("running", [False, True])


def test_batch_of_heavy_tailed_groups_ends_near_the_bound():
    assert median(simulate(SHAPES["lognormal"], seed).steps_over_bound for seed in range(3)) <= 1.15


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("prompt_tokens", [4, 65])
def test_one_group_fills_every_node_with_one_prefill_on_each(prompt_tokens, prefill):
    cluster = Cluster(Setup(prefill=prefill, decode=3, max_sequences=4))
    streams = cluster.client.submit(group(1, prompt_tokens, 40, size=12))
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    assert not any(stream.done for stream in streams)
    finish_exactly(cluster, *streams)
    assert causes(streams) == ["busy"] * 8
    assert tokens_prefilled(cluster) <= (1 if prefill and prompt_tokens > 16 else 3) * prompt_tokens + 8
    cluster.check_ending()


def test_group_stays_together_if_its_prompt_costs_more_than_its_wait():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=2, num_pages=64, chunk_tokens=512))
    streams = cluster.client.submit(group(1, 401, 4))
    finish_exactly(cluster, *streams)
    assert not causes(streams)


def test_node_gets_more_samples_before_a_slot_lacks_one():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=4, num_pages=64))
    streams = cluster.client.submit([request(topic, 4, 10 + topic % 7 if topic % 2 else 60) for topic in range(48)])
    cluster.run_until(lambda: streams[0].tokens and streams[1].tokens)
    while sum(bool(stream.tokens) for stream in streams) < 44:
        assert all(queue(cluster, node, "running") + queue(cluster, node, "waiting") >= 4 for node in cluster.nodes)
        cluster.run_for(0.002)
    assert causes(streams)


def test_node_that_another_client_empties_takes_this_ones_queue_without_the_controller():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=2, num_pages=64))
    other = cluster.connect()
    cluster.run_for(1)
    theirs = other.submit([request(topic, 4, 400) for topic in range(8)])
    cluster.run_for(0.1)
    mine = cluster.client.submit(group(99, 4, 400, size=2))
    cluster.run_for(0.5)
    cluster.controller.stop()
    for stream in theirs:
        if stream.route[-1][0] == "d1" or not stream.tokens:
            other.disconnect(stream)
    cluster.run_until(lambda: all(stream.tokens for stream in mine), within=0.2)
    assert [stream.route[-1][0] for stream in mine] == ["d1", "d1"]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_states", [0, 16])
def test_running_samples_spread_out_and_lose_no_token(stream, steps_in_flight, num_states):
    cluster = Cluster(
        Setup(decode=2, moves=EAGER, steps_in_flight=steps_in_flight, num_states=num_states, num_pages=64)
    )
    streams = cluster.client.submit(group(1, 20, 100, size=6, stream=stream, routes_from=0))
    cluster.run_until(lambda: queue(cluster, "d0", "running") == queue(cluster, "d1", "running") == 3)
    assert causes(streams) == ["busy"] * 3
    finish_exactly(cluster, *streams)
    for moved in (stream for stream in streams if causes([stream])):
        assert len([output for output in moved.outputs if output.kv_spans]) == len(moved.route)
    cluster.check_ending()


def test_running_samples_stay_if_they_are_likely_to_end_soon():
    cluster = Cluster(Setup(decode=2, moves=MovePolicy(least_gap=2), num_pages=64))
    streams = cluster.client.submit(group(1, 20, 100, size=6))
    finish_exactly(cluster, *streams)
    assert not causes(streams)


def test_kv_that_an_update_in_place_kept_is_not_given_up_for_a_move():
    cluster = Cluster(Setup(decode=2, moves=MovePolicy(least_gap=2, long_run=40), num_pages=64))
    streams = cluster.client.submit(group(1, 20, 120, size=6))
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.finish(*streams)
    assert all(stream.succeeded and set(versions(stream)) == {"default", "1"} for stream in streams)
    assert not causes(streams)


def test_next_turn_waits_for_the_node_that_has_its_kv():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=1, num_pages=64))
    finish_exactly(cluster, first := submit(cluster, 1, 4, 70))
    blocker = submit(cluster, 2, 4, 100)
    [turn] = cluster.client.submit([Request([*first.request.prompt, *first.tokens, 5], Sampling(), 4)])
    finish_exactly(cluster, blocker, turn)
    assert first.route == blocker.route == turn.route == [("d0", None)]
    assert turn.outputs[-1].num_cached_tokens == 64


def test_next_turn_follows_a_sample_that_moved():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=1, num_pages=64))
    *_, first = cluster.client.submit([request(0, 4, 100), request(1, 4, 10), request(2, 70, 4)])
    cluster.check_ending()
    assert first.route == [("d0", None), ("d1", "busy")]
    [turn] = cluster.client.submit([Request([*first.request.prompt, *first.tokens, 5], Sampling(), 4)])
    finish_exactly(cluster, turn)
    assert turn.outputs[-1].num_cached_tokens == 64


def test_new_node_takes_a_share_of_the_queue():
    cluster = Cluster(Setup(prefill=0, max_sequences=2))
    streams = submit_many(cluster, range(12), 4, 40)
    succeed(cluster, cluster.add_node("d1", "decode"))
    finish_exactly(cluster, *streams)
    assert len(causes(streams)) >= 4


@at_each_moment
@waiting_or_running
@pytest.mark.parametrize("mode", PAUSE_MODES)
def test_pause_finds_a_sample_that_is_between_nodes(mode, running, delay):
    cluster, streams = cluster_in_a_move(running, 0)
    cluster.client.stop()
    cluster.world.outside.after(delay, cluster.client.resume)
    succeed(cluster, cluster.pause(mode), cluster.update(1))
    cluster.run_for(0.1)
    if mode == "abort":
        assert [stream.ending.message for stream in streams] == [BY_A_PAUSE] * 4
    assert [stream.done for stream in streams] == [mode in ("drain", "abort")] * 4
    succeed(cluster, cluster.resume())
    if mode == "drain":
        finish_exactly(cluster, *streams)
    cluster.check_ending()
    assert mode == "abort" or all(stream.succeeded for stream in streams)


@at_each_moment
@waiting_or_running
def test_another_clients_abort_finds_a_sample_that_is_between_nodes(running, delay):
    cluster, streams = cluster_in_a_move(running, 0)
    other = cluster.connect()
    other.on_view(cluster.controller.view, -inf)
    cluster.run_for(delay)
    other.abort_matching("x")
    cluster.finish(*streams, within=0.1)
    assert [stream.ending.message for stream in streams] == [ON_REQUEST] * 4
    cluster.check_ending()


@at_each_moment
@waiting_or_running
@pytest.mark.parametrize("node", ["d0", "d1"])
def test_either_node_may_die_during_a_move(node, running, delay):
    cluster, streams = cluster_in_a_move(running, delay)
    cluster.kill(node)
    finish_exactly(cluster, *streams)
    cluster.check_ending()


@at_each_moment
def test_client_that_gives_up_during_a_move_leaves_nothing_on_either_node(delay):
    cluster, streams = cluster_in_a_move(False, delay)
    for stream in streams:
        cluster.client.disconnect(stream)
    cluster.run_until(lambda: all(node.counters.is_idle for node in cluster.nodes.values()), within=0.1)


def one_node_blocked():
    """Two long samples hold both slots of d1."""
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=2, num_pages=256))
    cluster.client.submit([request(topic, 4, 600 if topic % 2 else 10) for topic in range(4)])
    cluster.run_for(0.1)
    return cluster


def test_no_sample_is_left_behind_a_full_node_with_no_move_to_spare():
    cluster = one_node_blocked()
    finish_exactly(cluster, *cluster.client.submit(group(50, 4, 10, size=30)), within=5)


def test_an_urgent_sample_is_not_sent_to_wait_on_a_full_node():
    cluster = one_node_blocked()
    samples = group(60, 4, 4, size=2, priority=-1, node_hint="d0") + group(50, 4, 10, size=16, node_hint="d0")
    finish_exactly(cluster, *cluster.client.submit(samples)[:2], within=0.5)


def test_running_samples_keep_their_kv_while_the_controller_is_down():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=16, num_pages=512, moves=EAGER))
    cluster.kill_controller(restart_after=30)
    finish_exactly(cluster, *(streams := cluster.client.submit(group(1, 20, 100, size=8))))
    assert [sum(bool(output.kv_spans) for output in stream.outputs) for stream in streams] == [1] * 8


def test_a_running_sample_takes_its_count_of_cached_tokens_along():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=8, num_pages=256, moves=MovePolicy(long_run=40)))
    cluster.finish(submit(cluster, 1, 65, 2))
    finish_exactly(cluster, *(streams := cluster.client.submit(group(1, 65, 120, size=8))))
    counts = [[output.num_cached_tokens for output in stream.outputs if output.kv_spans] for stream in streams]
    assert {tuple(each) for each in counts} == {(64,), (64, 64)}


def drop_from_view(cluster, name):
    """As when a node is unwell for a moment. The client's next view has it again."""
    view = cluster.controller.view
    others = tuple(node for node in view.decode_nodes if node.name != name)
    cluster.client.on_view(structs.replace(view, decode_nodes=others), cluster.now)


@pytest.mark.parametrize("last_mail_is_lost", [False, True])
def test_a_node_that_returns_to_the_view_drops_what_went_elsewhere(last_mail_is_lost, monkeypatch):
    cluster, streams = cluster_in_a_move(running=False, delay=0)
    if last_mail_is_lost:  # a client closes its channel to such a node, with whatever is still in it
        deliver = cluster.client._deliver
        monkeypatch.setattr(cluster.client, "_deliver", lambda node, batch: node.name == "d0" or deliver(node, batch))
        cluster.run_until(lambda: "busy" in causes(streams), within=1)
        monkeypatch.undo()
    assert queue(cluster, "d0", "moving")
    drop_from_view(cluster, "d0")
    finish_exactly(cluster, *streams)
    succeed(cluster, cluster.pause("drain", drain_timeout=5), cluster.resume())
    cluster.check_ending()


def test_a_node_that_returns_to_the_view_gets_its_share_of_a_queue_again():
    cluster = Cluster(Setup(prefill=0, decode=2, max_sequences=2))
    finish_exactly(cluster, *submit_many(cluster, range(2), 4))
    drop_from_view(cluster, "d1")
    streams = cluster.client.submit(group(3, 4, 100, size=16))
    finish_exactly(cluster, *streams)
    assert sum(stream.route[-1][0] == "d1" for stream in streams) >= 6
