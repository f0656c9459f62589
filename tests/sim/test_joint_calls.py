"""The ranks of a sharded trainer commit together or not at all, and all hear which."""

from random import Random

import pytest

from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import Bucket, Commit, JointCall
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from pdray.sim.weight_store import ROWS
from tests.sim.stories import serves, succeed


def start(cluster, rank, weights=1, row_seconds=0.1, rows=None):
    """Returns one of three ranks, with its call."""
    trainer = cluster.trainer(weights)
    trainer.row_seconds, call = row_seconds, JointCall(f"call {weights}", f"ranks {weights}", rank, 3)
    return trainer, cluster.train(trainer, trainer.update_jointly(call, ROWS[rank::3] if rows is None else rows))


def common_error(cluster, *calls):
    cluster.finish(*calls)
    (error,) = {str(call.error) for call in calls}
    assert not cluster.controller.controller.state.unfinished
    return error


def test_nothing_commits_before_the_last_rank_even_if_that_has_nothing_to_send():
    cluster = Cluster(Setup())
    early = [start(cluster, rank, rows=ROWS[rank::2])[1] for rank in range(2)]
    cluster.run_for(5)
    assert not any(call.done for call in early)
    succeed(cluster, *early, start(cluster, 2, rows=[])[1])
    serves(cluster, 1)


def test_a_rank_that_dies_writing_fails_the_others():
    cluster = Cluster(Setup())
    (victim, _), *others = (start(cluster, rank) for rank in range(3))
    cluster.run_until(lambda: victim.num_rows_sent)
    victim.kill()
    assert "silent for 10 s" in common_error(cluster, *(call for _, call in others))
    serves(cluster, 0)


def test_a_rank_that_comes_too_late_gets_the_same_error_and_replaces_nothing():
    cluster = Cluster(Setup())
    error = common_error(cluster, start(cluster, 0)[1], start(cluster, 1)[1])
    assert "1 of its 3 ranks did not begin within 30 s" in error
    other = cluster.trainer(2)
    succeed(cluster, cluster.train(other, other.stage(ROWS)))
    cluster.finish(late := start(cluster, 2)[1])
    assert str(late.error) == error
    succeed(cluster, cluster.train(other, other.commit()))
    serves(cluster, 2)


def test_another_trainer_replaces_their_update_and_none_of_them_takes_it_back():
    cluster = Cluster(Setup())
    _, first = start(cluster, 0)
    cluster.run_for(1)
    other = cluster.trainer(2)
    staging = cluster.train(other, other.stage(ROWS))
    calls = [first, start(cluster, 1)[1], start(cluster, 2)[1]]
    succeed(cluster, staging)
    succeed(cluster, cluster.train(other, other.commit()))
    assert "another caller's update replaced it" in common_error(cluster, *calls)
    serves(cluster, 2)


def test_a_partial_update_does_not_cost_the_last_holder():
    cluster = Cluster(Setup(prefill=0))
    succeed(cluster, cluster.update(1))
    (holder := cluster.nodes["d0"]).stop()
    cluster.run_for(30)
    trainer = cluster.trainer(1)
    bucket = Bucket("ranks", Commit(partial=True), joint=JointCall("call", "ranks", 0, 1))
    cluster.finish(call := cluster.train(trainer, trainer.write(ROWS[:2], bucket)))
    assert call.error and holder.alive
    holder.resume()
    serves(cluster, 1)


def test_shards_that_leave_a_gap_fail_every_rank():
    cluster = Cluster(Setup())
    calls = [start(cluster, rank, rows=[ROWS[rank]])[1] for rank in range(3)]
    assert "lacks 1 tensors: second" in common_error(cluster, *calls)
    serves(cluster, 0)


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_two_sharded_trainers_never_mix_whoever_dies(seeds):
    """The simulator itself fails a commit of mixed rows, and an outcome that is not the true one."""
    num_committed = 0
    for seed in seeds:
        cluster, random, ranks = Cluster(Setup(), seed), Random(seed), {1: [], 2: []}
        events = [(weights, rank) for weights in ranks for rank in range(3)]
        events += random.sample(["rank", "d0", "controller", "sleep", "none"], 2)
        random.shuffle(events)
        for event in events:
            match event:
                case (weights, rank):
                    ranks[weights].append(start(cluster, rank, weights, random.choice([0.001, 0.1])))
                case "rank" if ranks[1]:
                    ranks[1].pop()[0].kill()
                case "d0":
                    cluster.kill("d0")
                case "controller":
                    cluster.kill_controller()
                case "sleep":
                    cluster.finish(cluster.sleep())
            cluster.run_for(random.choice([0, 0.01, 0.3]))
        cluster.finish(*cluster.calls)
        succeed(cluster, cluster.wake())
        for own in ranks.values():
            errors = [call.error for _, call in own]
            assert None not in errors or not any(isinstance(each, WeightUpdateError) for each in errors), seed
            assert "controller" in events or len(set(map(str, errors))) == 1, seed
            num_committed += None in errors
        cluster.check_ending()
    assert num_committed > len(seeds) / 10
