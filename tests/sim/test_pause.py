"""One call makes the whole cluster quiet, and each mode keeps its word."""

from dataclasses import replace
from itertools import permutations

import pytest

from pdray.protocol.cluster import PAUSE_MODES
from pdray.sim.cluster import Cluster
from pdray.sim.model import undisturbed
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import (
    cluster_with_every_queue_filled,
    finish_exactly,
    on_both_transports,
    queue,
    stall_a_write,
    submit,
    submit_many,
    succeed,
    versions,
)


def counters(cluster):
    return [node.counters for node in cluster.nodes.values()]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("mode", PAUSE_MODES)
def test_nothing_starts_behind_the_gate_and_nothing_moves_after_the_reply(mode, steps_in_flight):
    cluster, write = cluster_with_every_queue_filled(steps_in_flight=steps_in_flight)
    pause = cluster.pause(mode)
    cluster.run_for(0.5)
    assert not pause.done
    write.release()
    succeed(cluster, pause)
    before = counters(cluster)
    cluster.run_for(30)
    assert counters(cluster) == before
    succeed(cluster, cluster.resume())
    if mode != "abort":
        finish_exactly(cluster, *cluster.streams)
    cluster.check_ending()


@on_both_transports
def test_long_pause_loses_no_handoff_and_spends_no_deadline(transport):
    cluster = Cluster(Setup(transport=transport, handoff=replace(HANDOFF, credits=1)))
    under_way, write = stall_a_write(cluster, 1, 100, timeout=5)
    queued = submit(cluster, 2, timeout=5)
    cluster.run_until(lambda: queue(cluster, "d0", "prealloc"))
    pause = cluster.pause("in_place")
    cluster.run_for(1)
    write.release()
    succeed(cluster, pause)
    cluster.run_for(3 * HANDOFF.silence_timeout)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, under_way, queued)
    assert cluster.nodes["d0"].counters.failed_handoffs == 0
    cluster.check_ending()


@on_both_transports
@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_stuck_write_is_fenced_before_a_pause_returns(transport, mode):
    cluster = Cluster(Setup(transport=transport))
    stream, _ = stall_a_write(cluster, 1)
    succeed(cluster, cluster.pause(mode), within=HANDOFF.write_timeout + 4)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, stream)
    cluster.check_ending()


def running(cluster, topic=1):
    stream = submit(cluster, topic, 40, 60)
    cluster.run_until(lambda: len(stream.tokens) >= 5)
    return stream


def test_retract_keeps_tokens_and_frees_kv():
    cluster = Cluster(Setup())
    stream = running(cluster)
    succeed(cluster, cluster.pause("retract"))
    assert not any(node.pages_in_use for node in counters(cluster))
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, stream)
    assert stream.outputs[-1].num_retractions == 1


def test_in_place_keeps_kv():
    cluster = Cluster(Setup())
    stream = running(cluster)
    succeed(cluster, cluster.pause("in_place"), cluster.flush_cache())
    assert cluster.nodes["d0"].counters.pages_in_use
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, stream)
    assert len(cluster.nodes["d0"].plans) == 60


def test_abort_returns_the_tokens_so_far_and_spares_later_arrivals():
    cluster = Cluster(Setup())
    stream = running(cluster)
    succeed(cluster, cluster.pause("abort"))
    late = submit(cluster, 2)
    cluster.finish(stream)
    assert stream.ending.type == "abort" and stream.tokens == undisturbed(stream.request)[: len(stream.tokens)]
    succeed(cluster, cluster.pause("abort"))
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, late)


def test_drain_finishes_the_old_while_the_new_wait():
    cluster = Cluster(Setup())
    old = running(cluster)
    pause = cluster.pause("drain")
    cluster.run_for(0.1)
    new = submit(cluster, 2)
    succeed(cluster, pause)
    finish_exactly(cluster, old, within=0.01)
    assert not new.tokens
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, new)


def test_stronger_mode_escalates_a_pause_and_a_weaker_one_does_not_relax_it():
    cluster = Cluster(Setup())
    stream = running(cluster)
    steps = [("in_place", "in_place", True), ("retract", "retract", False), ("drain", "retract", False)]
    for mode, gate, holds_kv in steps:
        succeed(cluster, cluster.pause(mode))
        assert (cluster.controller.view.gate, cluster.nodes["d0"].counters.pages_in_use > 0) == (gate, holds_kv)
    succeed(cluster, cluster.pause("abort"))
    cluster.finish(stream, within=0.01)


def test_stronger_mode_cuts_a_drain_short():
    cluster = Cluster(Setup())
    stream = submit(cluster, 1, 40, 400)
    cluster.run_until(lambda: stream.tokens)
    drain = cluster.pause("drain")
    cluster.run_for(0.2)
    succeed(cluster, drain, cluster.pause("retract"), within=0.5)
    assert not stream.done


def test_drain_that_times_out_evicts_nobody_and_reopens_the_gate():
    cluster = Cluster(Setup())
    nodes, stream = list(cluster.nodes.values()), running(cluster)
    cluster.finish(drain := cluster.pause("drain", drain_timeout=0.1))
    assert "d0 did not drain" in str(drain.error)
    finish_exactly(cluster, stream, submit(cluster, 2))
    assert all(node.alive for node in nodes)


def test_late_arrivals_cannot_keep_a_drain_from_ending():
    cluster = Cluster(Setup(decode=2, step_seconds=0.005))

    def submit_without_rest():
        while len(cluster.calls) < 200:
            submit(cluster, len(cluster.streams), 20, 2)
            yield 0.015

    cluster.world.outside.spawn(submit_without_rest())
    for _ in range(100):
        succeed(cluster, cluster.pause("drain"), within=1)
        succeed(cluster, cluster.resume())
    finish_exactly(cluster, *cluster.streams)
    cluster.check_ending()


@pytest.mark.parametrize("order", list(permutations(["pause", "update", "resume"])))
def test_racing_pause_update_and_continue_fit_a_serial_order(order):
    cluster = Cluster(Setup(longest_delay=0.1))
    stream = running(cluster)
    calls = {"pause": lambda: cluster.pause("retract"), "update": lambda: cluster.update(1), "resume": cluster.resume}
    succeed(cluster, *[calls[name]() for name in order])
    view = cluster.controller.view
    assert view.version.name == "1"
    assert view.gate == ("open" if order.index("pause") < order.index("resume") else "retract")
    succeed(cluster, cluster.resume())
    cluster.check_ending()
    assert stream.succeeded and versions(stream)[-1] == "1"


def test_retract_flush_update_and_continue_each_work_under_a_backlog():
    cluster = Cluster(Setup(num_pages=16, max_sequences=4))
    streams = submit_many(cluster, range(16), 40, 20)
    cluster.run_until(lambda: streams[0].tokens)
    for call in [lambda: cluster.pause("retract"), cluster.flush_cache, lambda: cluster.update(1), cluster.resume]:
        succeed(cluster, call(), within=0.5)
    cluster.check_ending()
    assert all(stream.succeeded for stream in streams)


def test_flush_empties_the_prefix_cache_on_both_roles():
    cluster = Cluster(Setup())
    finish_exactly(cluster, submit(cluster, 1))
    succeed(cluster, cluster.flush_cache())
    finish_exactly(cluster, again := submit(cluster, 1))
    assert again.outputs[-1].num_cached_tokens == 0


@pytest.mark.parametrize("prefill", [0, 1])
def test_retract_between_two_chunks_leaves_no_old_kv(prefill):
    cluster = Cluster(Setup(prefill=prefill, chunk_tokens=16))
    stream, node = submit(cluster, 1, 200), cluster.nodes["p0" if prefill else "d0"]
    cluster.run_until(lambda: len(node.plans) == 3)
    succeed(cluster, cluster.update(1, "retract"))
    finish_exactly(cluster, stream, weights=1)
    cluster.check_ending()


def test_silent_node_is_dead_before_a_pause_returns():
    cluster = Cluster(Setup(decode=2))
    streams = submit_many(cluster, range(4), 40, 60)
    cluster.run_until(lambda: all(stream.tokens for stream in streams))
    (silent := cluster.nodes["d1"]).stop()
    succeed(cluster, cluster.pause("in_place"))
    assert not silent.alive
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *streams)
    cluster.check_ending()


def test_pause_does_not_wait_for_the_removal_that_is_queued_behind_it():
    cluster = Cluster(Setup())
    stream, _ = stall_a_write(cluster, 1)
    removal = cluster.remove_node("p0")
    cluster.run_for(0.1)
    succeed(cluster, cluster.pause("in_place"), removal, within=1)
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, stream)
    cluster.check_ending()


def test_a_request_that_is_aborted_while_held_harms_no_node():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.pause("retract"))
    held = submit(cluster, 0)
    cluster.run_until(lambda: cluster.nodes["d0"].counters.load)
    cluster.client.abort(held)
    cluster.finish(held)
    assert held.ending.type == "abort"
    succeed(cluster, cluster.resume())
    cluster.check_ending()
