"""An update commits everywhere or nowhere, and its owner hears which, whoever dies."""

import pytest

from pdray.core.controller.barrier import BARRIER_TIMEOUT
from pdray.core.controller.coverage import Coverage
from pdray.core.controller.holders import Holders
from pdray.core.controller.leases import Leases
from pdray.core.controller.node_calls import NodeCalls
from pdray.core.controller.transaction import Transaction
from pdray.protocol.errors import EngineUnavailableError, WeightUpdateError
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from pdray.sim.weight_store import ROWS, NumberedWeights
from tests.sim.stories import assert_random_runs_find, do, serves, submit_many, succeed, writing


def test_writers_that_each_hold_part_of_a_tensor_add_up_to_one_update():
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    slow = writing(cluster, trainer, ROWS[::2])
    trainer.row_seconds = 0.001
    assert do(cluster, trainer, trainer.stage(ROWS[1::2])) is None
    assert not slow.done
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 1)


def test_half_a_tensor_is_missing():
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    do(cluster, trainer, trainer.stage(ROWS[:-1]))
    assert "lacks 1 tensors: second" in do(cluster, trainer, trainer.commit())
    serves(cluster, 0)


def test_two_writers_of_the_same_values_at_once_are_refused():
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    slow = writing(cluster, trainer)
    do(cluster, trainer, trainer.stage(ROWS[:1]))
    cluster.finish(slow)
    assert "two writers sent tensor 'first' at the same time" in str(slow.error)
    serves(cluster, 0)


def test_nodes_that_read_different_checkpoints_commit_neither():
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    assert "read different weights" in do(cluster, trainer, trainer.update_from_disk(is_overwritten=True))
    serves(cluster, 0)


def test_successor_that_joins_within_a_round_catches_up_without_a_restart():
    cluster = Cluster(Setup(decode=2))
    cluster.kill("d1")
    for weights in (1, 2, 3):
        trainer = cluster.trainer(weights)
        assert do(cluster, trainer, trainer.stage(ROWS[:2])) is None
        cluster.run_until(cluster.is_whole)
        successor = cluster.nodes["d1"]
        cluster.run_for(0.1)  # for the client to hear of it
        streams = submit_many(cluster, range(4), 20, 30)
        cluster.run_until(lambda: cluster.nodes["d1"].counters.load)
        assert do(cluster, trainer, trainer.stage(ROWS[2:])) is None
        assert do(cluster, trainer, trainer.commit()) is None
        assert successor.alive and successor.weights == weights
        cluster.finish(*streams)
        assert all(stream.succeeded for stream in streams)
    serves(cluster, 3)


@pytest.mark.parametrize("fault", ["kill", "stop"])
@pytest.mark.parametrize("num_rows_before", [2, 4])
def test_update_rolls_forward_past_a_node_lost_between_its_calls(fault, num_rows_before):
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    succeed(cluster, cluster.pause("abort"))
    do(cluster, trainer, trainer.stage(ROWS[:num_rows_before], is_broadcast=True))
    cluster.kill("d0") if fault == "kill" else cluster.nodes["d0"].stop()
    assert do(cluster, trainer, trainer.stage(*[[row] for row in ROWS[num_rows_before:]], is_broadcast=True)) is None
    assert do(cluster, trainer, trainer.continue_generation()) is None
    serves(cluster, 1)


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_update_rolls_forward_past_a_node_that_its_writer_cannot_reach(fault):
    cluster = Cluster(Setup())
    trainer, node = cluster.trainer(1), cluster.nodes["d0"]
    call = writing(cluster, trainer)
    cluster.kill("d0") if fault == "kill" else trainer.cut_off_from.add("d0")
    succeed(cluster, call)
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 1)
    assert node.alive == (fault == "cut")


@pytest.mark.parametrize("wait", [0, 30])
@pytest.mark.parametrize("setup", [Setup(prefill=0), Setup()], ids=["alone", "beside another"])
def test_full_update_replaces_a_last_holder_that_stays_stopped(setup, wait):
    cluster = Cluster(setup)
    succeed(cluster, cluster.update(1))
    (holder := cluster.nodes["d0"]).stop()
    if setup.prefill:
        cluster.kill("p0")
    cluster.run_for(wait)
    succeed(cluster, cluster.update(2), within=30)
    assert not holder.alive
    serves(cluster, 2)


def test_incomplete_update_does_not_cost_the_last_holder_while_another_node_can_stage_it():
    cluster = Cluster(Setup())
    succeed(cluster, cluster.update(1))
    (holder := cluster.nodes["d0"]).stop()
    cluster.kill("p0")
    cluster.run_for(30)
    trainer = cluster.trainer(2)
    do(cluster, trainer, trainer.stage(ROWS[:2]))
    assert "lacks" in do(cluster, trainer, trainer.commit())
    holder.resume()
    serves(cluster, 1)


@pytest.mark.parametrize(("delay", "weights"), [(0.002, 2), (0.02, 1)], ids=["before buffers open", "after"])
def test_last_holder_that_comes_back_as_an_update_begins_on_the_others_costs_no_node(delay, weights):
    """They copy it into the buffers that the update wants. A new controller takes a round longer to open those."""
    cluster = Cluster(Setup(decode=2))
    succeed(cluster, cluster.update(1))
    (holder := cluster.nodes["d0"]).stop()
    cluster.kill("p0")
    cluster.kill("d1")
    cluster.run_for(20)
    cluster.kill_controller()
    cluster.run_for(20)
    nodes, update = list(cluster.nodes.values()), cluster.update(2)
    cluster.run_for(delay)
    holder.resume()
    cluster.finish(update)
    assert update.error is None if weights == 2 else "given other weights" in str(update.error)
    serves(cluster, weights)
    assert all(node.alive for node in nodes)


@pytest.mark.parametrize("by_owner", [True, False])
def test_continue_answers_in_time_while_a_bucket_hangs(by_owner):
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    succeed(cluster, cluster.pause("abort"))
    writing(cluster, trainer, is_broadcast=True)
    trainer.row_seconds = 250  # its lease is still renewed, as a receiver does for a trainer that has stopped
    cluster.run_for(12)
    assert cluster.controller.view.problems == ("update: its trainer has sent no tensor for over 10 s",)
    resume = cluster.train(trainer, trainer.continue_generation()) if by_owner else cluster.resume()
    cluster.finish(resume, within=BARRIER_TIMEOUT)
    assert "still being sent" in str(resume.error)
    succeed(cluster, cluster.update(2))
    cluster.run_for(800)  # the rest of the bucket lands
    serves(cluster, 2)


@pytest.mark.parametrize("controller_too", [False, True])
def test_continue_from_elsewhere_says_that_a_dead_trainers_update_was_lost(controller_too):
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    succeed(cluster, cluster.pause("abort"))
    do(cluster, trainer, trainer.stage(ROWS[:2], is_broadcast=True))
    writing(cluster, trainer, ROWS[2:], is_broadcast=True)
    trainer.kill()
    if controller_too:
        cluster.run_for(12)
        cluster.kill_controller()
    cluster.finish(resume := cluster.resume())
    assert isinstance(resume.error, WeightUpdateError) and "an update was lost" in str(resume.error)
    serves(cluster, 0)
    succeed(cluster, cluster.resume())


@pytest.mark.parametrize("cause", ["another caller's update replaced it", "the controller was replaced"])
def test_owner_whose_update_was_lost_hears_so_when_it_continues(cause):
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    succeed(cluster, cluster.pause("retract"))
    do(cluster, trainer, trainer.stage(ROWS))
    succeed(cluster, cluster.update(2)) if "caller" in cause else cluster.kill_controller()
    assert cause in do(cluster, trainer, trainer.continue_generation())
    serves(cluster, 2 if "caller" in cause else 0)


def test_only_its_owner_commits_an_update():
    cluster = Cluster(Setup())
    trainer = cluster.trainer(1)
    do(cluster, trainer, trainer.stage(ROWS))
    succeed(cluster, cluster.pause("retract"), cluster.resume())
    serves(cluster, 0)
    assert do(cluster, trainer, trainer.continue_generation()) is None
    serves(cluster, 1)


def test_late_writes_of_a_writer_that_lost_its_lease_reach_no_later_update():
    cluster = Cluster(Setup())
    late, next_one = cluster.trainer(1), cluster.trainer(2)
    call = writing(cluster, late)
    late.stop()
    assert do(cluster, next_one, next_one.stage(ROWS)) is None
    late.resume()
    cluster.finish(call)
    assert "its writer was silent" in str(call.error)
    assert do(cluster, next_one, next_one.commit()) is None
    serves(cluster, 2)


def test_continue_that_fails_past_the_commit_point_does_not_call_the_update_lost():
    cluster = Cluster(Setup(prefill=0))
    trainer, node = cluster.trainer(1), cluster.nodes["d0"]
    succeed(cluster, cluster.pause("retract"))
    do(cluster, trainer, trainer.stage(ROWS))
    call = cluster.train(trainer, trainer.continue_generation())
    cluster.run_until(lambda: cluster.controller.controller.state.version.epoch)
    node.stop()
    cluster.finish(call)
    assert isinstance(call.error, EngineUnavailableError)
    node.resume()
    cluster.run_until(cluster.is_whole)
    assert do(cluster, trainer, trainer.continue_generation()) is None
    serves(cluster, 1)


def test_continue_whose_only_node_dies_past_the_commit_point_asks_for_a_full_update():
    cluster = Cluster(Setup(prefill=0))
    trainer = cluster.trainer(1)
    succeed(cluster, cluster.pause("retract"))
    do(cluster, trainer, trainer.stage(ROWS))
    call = cluster.train(trainer, trainer.continue_generation())
    cluster.run_until(lambda: cluster.controller.controller.state.version.epoch)
    cluster.kill("d0")
    cluster.finish(call)
    assert isinstance(call.error, EngineUnavailableError) and "send a full update" in str(call.error)
    succeed(cluster, cluster.update(2))
    serves(cluster, 2)


def test_rename_that_comes_just_past_the_commit_point_is_kept():
    cluster = Cluster(Setup())
    trainer, controller = cluster.trainer(1), cluster.controller.controller
    do(cluster, trainer, trainer.stage(ROWS))
    commit = cluster.train(trainer, trainer.commit())
    cluster.run_until(lambda: controller.state.version.epoch)
    succeed(cluster, cluster.rename("late", trainer.owner), commit)
    assert controller.state.version.name == "late"


def test_bucket_that_completes_a_round_succeeds_whenever_another_groups_extras_come():
    for milliseconds in range(30):
        cluster = Cluster(Setup())
        first, second = cluster.trainer(1), cluster.trainer(1)
        cluster.world.history.offered.add(1)
        whole = cluster.train(first, first.stage(ROWS, is_broadcast=True))
        cluster.run_for(milliseconds / 1000)
        succeed(cluster, whole, cluster.train(second, second.stage([], is_broadcast=True)))
        serves(cluster, 1)


def _evict_members_that_miss_a_commit(sound):
    def review(self):
        membership = self._membership
        membership.review(
            evict=[each for each in membership.active() if membership.is_member(each) and not self.holds(each)]
        )
        sound(self)

    return review


def _fail_on_any_lost_node(sound):
    def ask(self, nodes, task):
        if len(results := (yield from sound(self, nodes, task))) < len(nodes):
            raise WeightUpdateError("one node is missing")
        return results

    return ask


def _commit_for_anyone(sound):
    return lambda self, owners: sound(self, [self.open.owner] if self.open else owners)


def _reuse_a_buffer_that_a_writer_can_reach(sound):
    def open_buffer(self, update_id):
        self._writers.clear()
        sound(self, update_id)

    return open_buffer


PLANTED = [
    (Holders, "review", _evict_members_that_miss_a_commit, "evicted though nothing was wrong"),
    (NodeCalls, "ask", _fail_on_any_lost_node, "no fault excuses this: .*one node is missing"),
    (Transaction, "resume", _commit_for_anyone, "committed unasked|yet committed|no fault excuses"),
    (Transaction, "_lost", lambda _: lambda self, owners: [], "seemed to succeed|no fault excuses"),
    (Coverage, "missing", lambda _: lambda self, partial=False: [], "had not checked|committed unasked"),
    (Leases, "take_lapsed", lambda _: lambda self: [], "still waiting|no fault excuses"),
]


@pytest.mark.parametrize(("owner", "method", "spoil", "symptom"), PLANTED, ids=[row[1] for row in PLANTED])
def test_random_runs_find_a_bug_planted_in_the_transaction(monkeypatch, owner, method, spoil, symptom):
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    assert_random_runs_find(symptom, monkeypatch, 300)


def test_reuse_of_a_buffer_that_a_lost_writer_can_reach_is_caught(monkeypatch):
    monkeypatch.setattr(NumberedWeights, "open", _reuse_a_buffer_that_a_writer_can_reach(NumberedWeights.open))
    with pytest.raises(AssertionError, match="a mix of weights"):
        test_late_writes_of_a_writer_that_lost_its_lease_reach_no_later_update()
