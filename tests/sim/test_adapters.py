"""Each adapter is merged into its own base, whatever has become of the nodes and the controller since the last."""

import pytest

from pdray.protocol.sleep import MEMORY
from pdray.protocol.updates import Bucket, Commit, JointCall
from pdray.sim.cluster import Cluster
from pdray.sim.model import LAUNCH_WEIGHTS
from pdray.sim.setup import Setup
from pdray.sim.weight_store import ROWS, NumberedWeights
from tests.sim.stories import assert_random_runs_find, do, serves, submit, succeed, versions


def peft_trainer(cluster, weights, base=LAUNCH_WEIGHTS):
    trainer = cluster.trainer(weights)
    trainer.base = base
    return trainer


def rows_sent(cluster, weights, base=LAUNCH_WEIGHTS):
    trainer = peft_trainer(cluster, weights, base)
    assert do(cluster, trainer, trainer.update()) is None
    serves(cluster, weights)
    return trainer.num_rows_sent


def load(cluster, weights, name):
    trainer = peft_trainer(cluster, weights)
    cluster.world.history.offered.add(weights)
    return do(cluster, trainer, trainer.write(ROWS, Bucket("http", Commit(str(weights), adapter=name))))


def unload(cluster, name):
    trainer, commit = cluster.trainer(LAUNCH_WEIGHTS), Commit(str(LAUNCH_WEIGHTS), unloads=name)
    cluster.world.history.offered.add(LAUNCH_WEIGHTS)
    return do(cluster, trainer, trainer._ask(lambda controller: controller.transaction.unload_adapter("http", commit)))


@pytest.fixture
def cluster():
    cluster = Cluster(Setup(prefill=2, decode=2))
    assert rows_sent(cluster, 1) == 0
    return cluster


def test_a_base_is_sent_only_when_it_differs(cluster):
    assert [rows_sent(cluster, 2), rows_sent(cluster, 3, base=9), rows_sent(cluster, 4, base=9)] == [0, len(ROWS), 0]
    succeed(cluster, cluster.update(5))
    assert [rows_sent(cluster, 6, base=5), rows_sent(cluster, 7, base=9)] == [0, len(ROWS)]


def test_the_base_outlives_every_process_in_turn(cluster):
    for name in list(cluster.nodes):
        cluster.kill_controller(restart_after=0.05)
        cluster.kill(name)
        cluster.run_for(1)
        cluster.run_until(cluster.is_whole)
    assert rows_sent(cluster, 2) == 0


@pytest.mark.parametrize(("dropping", "expected"), [("no", 0), ("yes", len(ROWS))])
def test_only_level_2_drops_the_base(cluster, dropping, expected):
    succeed(cluster, cluster.sleep(MEMORY, dropping, "retract"))
    succeed(cluster, cluster.wake())
    assert rows_sent(cluster, 2) == expected


def test_an_adapter_whose_base_was_dropped_after_it_was_staged_is_refused(cluster):
    trainer = peft_trainer(cluster, 2)
    assert do(cluster, trainer, trainer.stage(ROWS)) is None
    succeed(cluster, cluster.sleep(MEMORY, "yes", "retract"))
    assert "needs its base" in do(cluster, trainer, trainer.commit())


def test_a_base_that_was_staged_before_gives_way_to_the_adapters_own(cluster):
    trainer = cluster.trainer(2)
    assert do(cluster, trainer, trainer.stage(ROWS)) is None
    trainer.base = LAUNCH_WEIGHTS
    assert do(cluster, trainer, trainer.stage(ROWS)) is None
    assert do(cluster, trainer, trainer.commit()) is None
    serves(cluster, 2)


def test_a_partial_update_cannot_follow_an_adapter(cluster):
    trainer = cluster.trainer(2)
    assert "cannot follow" in do(cluster, trainer, trainer.write(ROWS[:2], Bucket("it", Commit("2", partial=True))))
    serves(cluster, 1)


@pytest.mark.parametrize(("base", "expected"), [(LAUNCH_WEIGHTS, 0), (9, len(ROWS))])
def test_a_sharded_trainers_ranks_compare_their_base_together(cluster, base, expected):
    ranks = [peft_trainer(cluster, 2, base) for _ in range(2)]
    calls = [
        cluster.train(rank, rank.update_jointly(JointCall("call", "ranks", at, 2), ROWS[at::2]))
        for at, rank in enumerate(ranks)
    ]
    succeed(cluster, *calls)
    assert sum(rank.num_rows_sent for rank in ranks) == expected
    serves(cluster, 2)


def test_one_named_adapter_at_a_time(cluster):
    assert load(cluster, 2, "a") is None
    cluster.kill_controller(restart_after=0.05)
    cluster.run_for(1)
    assert "'a' is loaded" in load(cluster, 3, "b")
    assert "no adapter named 'b'" in unload(cluster, "b")
    assert load(cluster, 4, "a") is None
    assert cluster.controller.view.version.adapter == "a"
    assert unload(cluster, "a") is None
    assert cluster.controller.view.version.adapter is None
    serves(cluster, LAUNCH_WEIGHTS)


def running(cluster, adapter):
    stream = submit(cluster, 1, 40, 60, adapter=adapter)
    cluster.run_until(lambda: stream.tokens)
    return stream


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_load_ends_every_request_for_the_base_before_the_adapter_makes_a_token(cluster, mode):
    under_way = running(cluster, None)
    succeed(cluster, cluster.pause(mode))
    held, early = submit(cluster, 3), submit(cluster, 4, adapter="a")
    assert load(cluster, 2, "a") is None
    succeed(cluster, cluster.resume())
    late, other = submit(cluster, 5), submit(cluster, 6, adapter="b")
    cluster.finish(*cluster.streams)
    for stream in under_way, held, late, other:
        assert "is not served while the adapter 'a' is loaded" in stream.ending.message
        assert "2" not in versions(stream)
    assert (early.succeeded, set(versions(early))) == (True, {"2"})


def test_a_request_does_not_go_on_under_another_name(cluster):
    for asked, change in (None, lambda: load(cluster, 2, "a")), ("a", lambda: unload(cluster, "a")):
        stream = running(cluster, asked)
        assert change() is None
        cluster.finish(stream)
        assert stream.ending.type == "abort"


@pytest.mark.parametrize(("name", "ending"), [("a", "length"), ("b", "abort")])
def test_requests_outlast_an_unload_and_a_load_of_their_adapter_in_one_pause(cluster, name, ending):
    assert load(cluster, 2, "a") is None
    stream = running(cluster, "a")
    succeed(cluster, cluster.pause("retract"))
    assert (unload(cluster, "a"), load(cluster, 3, name)) == (None, None)
    succeed(cluster, cluster.resume())
    cluster.finish(stream)
    assert stream.ending.type == ending


@pytest.mark.long
def test_random_runs_find_a_joiner_that_is_not_given_the_base(monkeypatch):
    monkeypatch.setattr(NumberedWeights, "keep_base", lambda self, grant, names: self.accept(grant, names, None))
    assert_random_runs_find("not into its base|base that it did not keep", monkeypatch, 200)
