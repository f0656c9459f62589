"""Sleep gives all memory back, and nothing is lost or wrong after the wake."""

from itertools import permutations

import pytest

from pdray.core.controller.sleep import Sleep
from pdray.core.node.handoff_sender import HandoffSender
from pdray.core.node.node import Node
from pdray.protocol.aborts import BY_A_PAUSE
from pdray.protocol.cluster import PAUSE_MODES, ClusterState
from pdray.protocol.events import SetMemory
from pdray.protocol.sleep import MEMORY, SCHEDULING
from pdray.sim import node_process
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from pdray.sim.weight_store import ROWS
from tests.sim.stories import (
    assert_random_runs_find,
    cluster_with_every_queue_filled,
    finish_exactly,
    on_both_transports,
    stall_a_write,
    submit,
    submit_many,
    succeed,
)

WEIGHTS, KV = frozenset(["weights"]), frozenset(["kv_cache"])
at_both_levels = pytest.mark.parametrize("dropping", ["no", "yes"])


def released(cluster):
    return {node.released for node in cluster.nodes.values()}


def stays_waiting(cluster, *streams, seconds=30):
    steps = [len(node.steps) for node in cluster.nodes.values()]
    cluster.run_for(seconds)
    assert not any(stream.done for stream in streams)
    assert steps == [len(node.steps) for node in cluster.nodes.values()]
    assert cluster.is_whole()


@on_both_transports
@pytest.mark.parametrize("mode", ["in_place", "retract", "drain"])
def test_requests_in_every_queue_finish_exactly_after_a_sleep(transport, mode):
    cluster, write = cluster_with_every_queue_filled(transport=transport)
    sleep = cluster.sleep(mode=mode)
    cluster.run_for(1)
    assert not sleep.done and released(cluster) == {frozenset()}, "a write is under way"
    write.release()
    succeed(cluster, sleep)
    assert released(cluster) == {MEMORY}
    stays_waiting(cluster, submit(cluster, 99))
    succeed(cluster, cluster.wake())
    finish_exactly(cluster, *cluster.streams)
    assert not any(node.counters.failed_handoffs for node in cluster.nodes.values())
    cluster.check_ending()


def test_pool_is_not_freed_under_a_write_that_will_not_end():
    cluster = Cluster(Setup())
    stream, _ = stall_a_write(cluster, 1)
    succeed(cluster, cluster.sleep())
    succeed(cluster, cluster.wake())
    finish_exactly(cluster, stream)


def test_level_0_frees_nothing_and_any_wake_ends_it():
    cluster = Cluster(Setup())
    stream = submit(cluster, 1, new_tokens=30)
    cluster.run_until(lambda: stream.tokens)
    succeed(cluster, cluster.sleep(SCHEDULING, mode="in_place"))
    assert released(cluster) == {frozenset()} and cluster.nodes["d0"].counters.pages_in_use
    stays_waiting(cluster, stream)
    succeed(cluster, cluster.wake(KV))
    finish_exactly(cluster, stream)


def test_deadlines_stand_still_until_there_are_weights_to_serve():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep(dropping="yes"))
    stream = submit(cluster, 1, timeout=5)
    stays_waiting(cluster, stream, seconds=200)
    succeed(cluster, cluster.wake())
    stays_waiting(cluster, stream, seconds=200)
    succeed(cluster, cluster.update(1))
    finish_exactly(cluster, stream, weights=1)


@at_both_levels
@pytest.mark.parametrize("order", [*permutations(["weights", "kv_cache", "update", "continue"])], ids="-".join)
def test_requests_wait_for_both_tags_the_update_and_the_continue_in_any_order(order, dropping):
    cluster = Cluster(Setup())
    succeed(cluster, cluster.pause("retract"), cluster.sleep(dropping=dropping))
    stream = submit(cluster, 1)
    calls = {"weights": lambda: cluster.wake(WEIGHTS), "kv_cache": lambda: cluster.wake(KV), "continue": cluster.resume}
    for name in order:
        if name == order[-1] == "update" and dropping == "no":
            return finish_exactly(cluster, stream)
        stays_waiting(cluster, stream, seconds=1)
        succeed(cluster, cluster.update(1) if name == "update" else calls[name]())
        if name != "update":
            succeed(cluster, calls[name]())
    finish_exactly(cluster, stream, weights=1)


def test_repeated_sleep_spares_the_requests_that_wait_but_a_pause_aborts_them():
    cluster = Cluster(Setup())
    before = submit(cluster, 1, new_tokens=100)
    cluster.run_until(lambda: before.tokens)
    succeed(cluster, cluster.sleep(mode="abort"))
    during = submit(cluster, 2)
    cluster.run_for(1)
    succeed(cluster, cluster.sleep(mode="abort"))
    stays_waiting(cluster, during)
    succeed(cluster, cluster.pause("abort"))
    cluster.finish(during)
    assert before.ending.message == during.ending.message == BY_A_PAUSE


@pytest.mark.parametrize(("dropping", "is_dropped"), [("unless_asleep", False), ("yes", True)])
def test_second_release_keeps_an_update_that_came_meanwhile_but_level_2_does_not(dropping, is_dropped):
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep(dropping=dropping))
    succeed(cluster, cluster.update(1))
    succeed(cluster, cluster.sleep(dropping=dropping))
    assert cluster.controller.view.weights_dropped == is_dropped


def test_incomplete_update_fails_and_the_engine_goes_on_waiting():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep(dropping="yes"))
    succeed(cluster, cluster.wake())
    stream, trainer = submit(cluster, 1), cluster.trainer(1)
    succeed(cluster, cluster.train(trainer, trainer.stage(ROWS[:2])))
    cluster.finish(commit := cluster.train(trainer, trainer.commit()))
    assert "lacks 1 tensors" in str(commit.error)
    stays_waiting(cluster, stream)
    succeed(cluster, cluster.update(2))
    finish_exactly(cluster, stream, weights=2)


@at_both_levels
def test_update_that_is_staged_or_being_written_outlasts_a_sleep_and_a_wake(dropping):
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    trainer.row_seconds = 1
    for rows, change in (ROWS[:1], lambda: cluster.sleep(dropping=dropping)), (ROWS[1:], cluster.wake):
        writing = cluster.train(trainer, trainer.stage(rows))
        cluster.run_for(0.5)
        succeed(cluster, writing, change())
    succeed(cluster, cluster.train(trainer, trainer.commit()))
    finish_exactly(cluster, submit(cluster, 1), weights=1)


@pytest.mark.parametrize("lacking", sorted(MEMORY))
def test_wake_that_one_node_has_no_room_for_is_undone_on_all(lacking):
    cluster = Cluster(Setup(decode=2))
    succeed(cluster, cluster.sleep())
    stream, nodes = submit(cluster, 1), dict(cluster.nodes)
    cluster.world.short_of["d1"] = lacking
    for _ in range(2):
        cluster.finish(wake := cluster.wake())
        assert "d1: it found too little memory" in str(wake.error)
        assert released(cluster) == {MEMORY} == {cluster.controller.view.asleep}
    stays_waiting(cluster, stream)
    cluster.world.short_of.clear()
    succeed(cluster, cluster.wake())
    finish_exactly(cluster, stream)
    assert cluster.nodes == nodes


@at_both_levels
@pytest.mark.parametrize("victim", ["p0", "d0", "controller", "all but p0"])
def test_process_that_dies_during_sleep_comes_back_asleep(victim, dropping):
    cluster = Cluster(Setup())
    succeed(cluster, cluster.update(1))
    stream = submit(cluster, 1, new_tokens=30)
    succeed(cluster, cluster.sleep(dropping=dropping))
    for name in ["d0", "controller"] if victim == "all but p0" else [victim]:
        cluster.kill_controller() if name == "controller" else cluster.kill(name)
    cluster.run_for(200)
    assert cluster.is_whole() and released(cluster) == {MEMORY}
    succeed(cluster, cluster.wake())
    if dropping == "yes":
        succeed(cluster, cluster.update(2))
    finish_exactly(cluster, stream, weights=2 if dropping == "yes" else 1)


def test_every_node_may_die_while_the_weights_are_dropped():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep(dropping="yes"))
    stream = submit(cluster, 1)
    for name in cluster.nodes:
        cluster.kill(name)
    cluster.run_for(10)
    succeed(cluster, cluster.wake())
    stays_waiting(cluster, stream, seconds=200)
    succeed(cluster, cluster.update(1))
    finish_exactly(cluster, stream, weights=1)


def test_sleep_waits_for_a_replacement_that_is_still_starting():
    cluster = Cluster(Setup())
    old = cluster.nodes["p0"]
    cluster.kill("p0")
    cluster.run_until(lambda: cluster.nodes["p0"] is not old and not cluster.nodes["p0"].released)
    cluster.nodes["p0"].stop()
    cluster.world.outside.after(3, cluster.nodes["p0"].resume)
    succeed(cluster, cluster.sleep())
    assert released(cluster) == {MEMORY}


def test_wake_that_loses_its_controller_is_undone_and_can_be_repeated():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep())
    wake = cluster.wake()
    cluster.run_until(lambda: not cluster.controller.controller.state.released)
    cluster.kill_controller()
    cluster.run_for(10)
    assert wake.error and released(cluster) == {MEMORY}
    succeed(cluster, cluster.wake())
    cluster.check_ending()


@at_both_levels
def test_nodes_are_added_and_removed_during_sleep(dropping):
    cluster = Cluster(Setup())
    succeed(cluster, cluster.sleep(dropping=dropping))
    stream = submit(cluster, 1)
    succeed(cluster, cluster.add_node("d1", "decode"))
    cluster.run_until(cluster.is_whole)
    succeed(cluster, cluster.remove_node("d0"))
    succeed(cluster, cluster.update(1))
    succeed(cluster, cluster.wake())
    finish_exactly(cluster, stream, weights=1)


@pytest.mark.parametrize("load_weights", [True, False])
def test_engine_starts_asleep(load_weights):
    cluster = Cluster(Setup(start_asleep=True, load_weights=load_weights))
    stream = submit(cluster, 1)
    stays_waiting(cluster, stream)
    succeed(cluster, cluster.wake())
    if not load_weights:
        stays_waiting(cluster, stream)
        succeed(cluster, cluster.update(1))
    finish_exactly(cluster, stream, weights=0 if load_weights else 1)


@pytest.mark.parametrize("mode", PAUSE_MODES)
def test_host_tier_outlasts_a_sleep(mode):
    cluster = Cluster(Setup(prefill=0, num_host_pages=64, num_dp_ranks=2))
    finish_exactly(cluster, *submit_many(cluster, [1], 70, rank_hint=0))
    succeed(cluster, cluster.sleep(mode=mode))
    assert cluster.nodes["d0"].counters.pages_cached == 0
    succeed(cluster, cluster.wake())
    finish_exactly(cluster, *submit_many(cluster, [1], 70, rank_hint=0))
    assert cluster.nodes["d0"].counters.host_pages_loaded == 4


def _keep_the_cache(self, event, on_memory_set=Node._on_memory_set):
    self._context.endpoint = event.endpoint  # so that it takes the pool for the same
    on_memory_set(self, event)


SLEEP_FAULTS = {
    "is wrong": (Node, "_on_memory_set", _keep_the_cache),
    "took the trainer's memory": (node_process, "memory_at_start", lambda state: SetMemory(frozenset(), False)),
    "holds memory that the trainer was given": (Sleep, "_until_applied", lambda self, action: iter(())),
    "wrong weights": (ClusterState, "holds_gate", property(lambda self: self.caller_paused or bool(self.asleep))),
}


@pytest.mark.parametrize("symptom", SLEEP_FAULTS)
def test_random_runs_find_a_sleep_that_goes_astray(monkeypatch, symptom):
    monkeypatch.setattr(*SLEEP_FAULTS[symptom])
    assert_random_runs_find(symptom, monkeypatch, 200)


def test_link_that_is_left_open_through_a_sleep_is_caught(monkeypatch):
    monkeypatch.setattr(HandoffSender, "_pools_sleep", False)
    monkeypatch.setattr(HandoffSender, "has_links", False)
    with pytest.raises(AssertionError, match="with links open"):
        test_requests_in_every_queue_finish_exactly_after_a_sleep("direct", "retract")
