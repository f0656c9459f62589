"""A trainer writes to two nodes, which pass the update on, and no one death costs the update."""

import pytest

from pdray.core.controller.relay import Relay
from pdray.protocol.sleep import MEMORY
from pdray.protocol.updates import Bucket, JointCall
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from pdray.sim.weight_store import ROWS, NumberedWeights
from tests.sim.stories import assert_random_runs_find, do, serves, succeed, writing

FOUR = Setup(prefill=2, decode=2)


@pytest.fixture
def calls(monkeypatch):
    """Each call of these methods of a node's weights, as the method and the node."""
    seen = []

    def watch(method):
        sound = getattr(NumberedWeights, method)

        def watched(self, *arguments):
            seen.append((method, self._node.name))
            return sound(self, *arguments)

        watched.__name__ = method
        monkeypatch.setattr(NumberedWeights, method, watched)

    for method in "relay", "send_to":
        watch(method)
    return seen


def update_of(cluster):
    return cluster.controller.controller.transaction.open


def written_to(cluster):
    """The nodes that writers may now write to."""
    return {node.name for lease in cluster.controller.controller.transaction.leases for node in lease.node_of.values()}


def about_to_relay(cluster, trainer):
    """Starts an update, and returns when a node has opened its buffer to another."""
    call = cluster.train(trainer, trainer.update())
    cluster.run_until(lambda: cluster.nodes["p0"]._store._writers)
    return call


@pytest.mark.parametrize("num_nodes", [1, 2, 3, 4, 9])
def test_a_trainer_writes_to_two_nodes_however_many_there_are(num_nodes, calls):
    cluster = Cluster(Setup(prefill=0, decode=num_nodes))
    trainer = cluster.trainer(1)
    for rows in ROWS[:3], ROWS[3:]:
        trainer.row_seconds, call = 0.1, cluster.train(trainer, trainer.stage(rows))
        cluster.run_until(lambda: written_to(cluster))
        assert len(written_to(cluster)) == min(num_nodes, 2)
        succeed(cluster, call)
    assert len(update_of(cluster).nodes) == num_nodes  # so the commit has nothing left to relay
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 1)
    assert [method for method, _ in calls] == ["relay"] * max(0, num_nodes - 2)
    assert all(calls.count(call) <= 3 for call in calls)


@pytest.mark.parametrize("num_ranks", [2, 4])
def test_a_sharded_trainer_writes_to_two_nodes_however_many_ranks_it_has(num_ranks, calls):
    cluster, updates = Cluster(FOUR), []
    for rank in range(num_ranks):
        trainer, call = cluster.trainer(1), JointCall("call", "owner", rank, num_ranks)
        updates.append(cluster.train(trainer, trainer.update_jointly(call, ROWS[rank::num_ranks])))
    succeed(cluster, *updates)
    serves(cluster, 1)
    assert len(calls) == 2


def test_the_two_nodes_are_on_different_machines():
    for seed in range(8):
        cluster = Cluster(Setup(prefill=2, decode=3, transport="mixed"), seed)
        writing(cluster, cluster.trainer(1))
        machines = {name: node.status.endpoint.machine for name, node in cluster.nodes.items()}
        assert {machines[name] for name in written_to(cluster)} == set(machines.values())


@pytest.mark.parametrize("fault", ["kill", "stop"])
@pytest.mark.parametrize("victim", ["d0", "p0"], ids=["relaying", "receiving"])
def test_a_node_lost_at_any_moment_costs_neither_the_update_nor_another_node(victim, fault, calls):
    for milliseconds in range(0, 70, 2):
        cluster = Cluster(FOUR)
        others = [node for name, node in cluster.nodes.items() if name != victim]
        call = cluster.update(1)
        cluster.run_for(milliseconds / 1000)
        cluster.kill(victim) if fault == "kill" else cluster.nodes[victim].stop()
        succeed(cluster, call)
        serves(cluster, 1)
        assert all(node.alive for node in others)
        assert sum(method == "send_to" for method, _ in calls) == 1  # to the victim's successor
        calls.clear()


def test_after_one_of_the_two_is_lost_the_other_is_not_left_with_the_only_copy():
    cluster = Cluster(FOUR)
    trainer = cluster.trainer(1)
    call = writing(cluster, trainer, ROWS[:3])
    cluster.kill("d0")
    succeed(cluster, call)
    cluster.kill("d1")
    assert do(cluster, trainer, trainer.stage(ROWS[3:])) is None
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 1)


def test_losing_both_before_they_have_relayed_leaves_the_old_weights():
    cluster = Cluster(FOUR)
    call = about_to_relay(cluster, cluster.trainer(1))
    cluster.kill("d0")
    cluster.kill("d1")
    cluster.finish(call)
    assert "every node that had it was lost" in str(call.error)
    serves(cluster, 0)


def test_a_trainer_that_cannot_reach_the_two_is_given_others_next_time():
    cluster = Cluster(FOUR)
    for weights, error in (1, "could not be written to"), (2, "None"):
        trainer = cluster.trainer(weights)
        trainer.cut_off_from = {"d0", "d1"}
        assert error in str(do(cluster, trainer, trainer.update()))
    serves(cluster, 2)


@pytest.mark.parametrize("cut_from", [["d0"], ["d0", "d1", "p1"]])
def test_a_node_that_one_cannot_reach_is_tried_from_another_and_then_left_to_copy(cut_from, calls):
    cluster = Cluster(FOUR)
    restores = [cluster.cut(name, "p0") for name in cut_from]
    succeed(cluster, cluster.update(1))
    assert [method for method, _ in calls] == ["relay"] * 3 + ["send_to"] * (len(cut_from) > 1)
    for restore in restores:
        restore()
    trainer = cluster.trainer(2)
    assert do(cluster, trainer, trainer.stage(ROWS)) is None
    cluster.run_for(6)  # what was given up lands
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 2)


def test_a_relay_that_the_controller_did_not_outlive_leaves_no_buffer_set_aside():
    cluster = Cluster(FOUR)
    call, store = about_to_relay(cluster, cluster.trainer(1)), cluster.nodes["p0"]._store
    buffer = store._buffer
    cluster.kill_controller()
    cluster.finish(call)
    serves(cluster, 0)
    succeed(cluster, cluster.update(2))
    serves(cluster, 2)
    assert store._buffer is buffer


@pytest.mark.parametrize("dropping", ["no", "yes"])
def test_buckets_on_both_sides_of_a_sleep_are_relayed(dropping, calls):
    cluster = Cluster(FOUR)
    trainer = cluster.trainer(1)
    do(cluster, trainer, trainer.stage(ROWS[:1]))
    succeed(cluster, cluster.sleep(MEMORY, dropping))
    do(cluster, trainer, trainer.stage(ROWS[1:]))
    assert do(cluster, trainer, trainer.commit()) is None
    succeed(cluster, cluster.wake())
    serves(cluster, 1)
    assert [method for method, _ in calls] == ["relay"] * 2


def test_what_was_written_is_relayed_before_a_checkpoint_is_read_over_it():
    cluster = Cluster(FOUR)
    trainer, cluster.world.checkpoints["folder"] = cluster.trainer(1), lambda: 1
    do(cluster, trainer, trainer.stage(ROWS[:1]))
    succeed(cluster, cluster._control.start(lambda each: each.read_checkpoint(Bucket(trainer.owner), "folder")))
    assert len(update_of(cluster).nodes) == 4


def _accept_a_failed_relay(sound):
    def relay(self, *arguments):
        try:
            sound(self, *arguments)
        except Exception:
            self._unreached.clear()

    return relay


def _forget_what_may_yet_land(_):
    def unfinished_relays(self):
        return []

    return unfinished_relays


def _commit_without_relaying(_):
    def run(self, update):
        update.nodes, update.waiting = update.nodes + update.waiting, []
        yield from ()

    return run


PLANTED = [
    (NumberedWeights, "relay", _accept_a_failed_relay, "no grant|a mix of weights"),
    (NumberedWeights, "unfinished_relays", _forget_what_may_yet_land, "no grant|a mix of weights"),
    (Relay, "run", _commit_without_relaying, "had not checked"),
]


@pytest.mark.long
@pytest.mark.parametrize(("owner", "method", "spoil", "symptom"), PLANTED, ids=[row[1] for row in PLANTED])
def test_random_runs_find_a_bug_planted_in_the_relay(monkeypatch, owner, method, spoil, symptom):
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    assert_random_runs_find(symptom, monkeypatch, 600)
