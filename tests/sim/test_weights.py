"""Every token comes from the version that it reports, and the committed weights outlive any one process."""

import pytest

from pdray.protocol.cluster import PAUSE_MODES
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, queue, submit, submit_many, succeed, versions


def updated_cluster(**setup):
    cluster = Cluster(Setup(**setup))
    succeed(cluster, cluster.update(1))
    return cluster


@pytest.mark.parametrize("prefill", [0, 1])
def test_popular_prefix_does_not_keep_old_kv_after_an_update_in_place(prefill):
    cluster = Cluster(Setup(prefill=prefill))
    finish_exactly(cluster, submit(cluster, 1, 70))
    old = submit(cluster, 1, 70, 60)
    cluster.run_until(lambda: old.tokens)
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.finish(old)
    assert [span.version.name for output in old.outputs for span in output.kv_spans] == ["default"]
    finish_exactly(cluster, submit(cluster, 1, 70), weights=1)
    cluster.check_ending()


def test_kv_made_on_a_new_prefix_is_not_joined_to_an_old_one():
    cluster = Cluster(Setup(decode=2, max_sequences=1))
    finish_exactly(cluster, *submit_many(cluster, [1, 1], 40))  # both decode nodes now hold the prefix
    ahead = submit(cluster, 2, 400)
    cluster.run_until(lambda: queue(cluster, "p0", "running"))
    behind = submit(cluster, 1, 80)
    cluster.run_until(lambda: queue(cluster, "p0", "bootstrap"))
    succeed(cluster, cluster.update(1, "in_place"))
    finish_exactly(cluster, behind, weights=1)
    cluster.finish(ahead)
    cluster.check_ending()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_each_token_reports_the_version_that_made_it(mode, steps_in_flight, stream):
    cluster = Cluster(Setup(steps_in_flight=steps_in_flight))
    output = submit(cluster, 1, 40, 60, stream=stream)
    for weights in (1, 2):
        cluster.run_for(0.3)
        succeed(cluster, cluster.update(weights, mode))
    cluster.check_ending()  # the oracle has matched each logprob against its version
    assert list(dict.fromkeys(versions(output))) == ["default", "1", "2"]


def test_tokens_made_on_old_kv_are_not_reported_with_the_kv_that_replaced_it():
    cluster = Cluster(Setup(prefill=0, num_pages=5))
    _, victim = submit_many(cluster, [1, 2], 10, 40, stream=False)
    cluster.run_for(0.2)
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.check_ending()
    assert victim.outputs[-1].num_retractions == 1
    reported = [(output.version.name, [span.version.name for span in output.kv_spans]) for output in victim.outputs]
    assert reported == [("default", ["default"]), ("1", []), ("1", ["1"])]


@pytest.mark.parametrize("mode", PAUSE_MODES)
def test_update_never_lifts_a_callers_pause(mode):
    cluster = Cluster(Setup())
    succeed(cluster, cluster.pause(mode))
    waiting = submit(cluster, 1)
    succeed(cluster, cluster.update(1), cluster.rename("renamed"))
    cluster.run_for(5)
    assert not waiting.tokens
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, waiting, weights=1)


def test_restarted_node_gets_the_committed_weights_from_a_peer():
    cluster = updated_cluster()
    cluster.kill("d0")
    finish_exactly(cluster, submit(cluster, 1), weights=1)
    cluster.check_ending()


def test_replacement_joins_while_a_trainer_keeps_the_controller_busy():
    cluster = updated_cluster(decode=2)
    cluster.kill("d1")
    calls = [cluster.flush_cache()]
    while cluster.now < 5:
        calls.append(cluster.flush_cache())
        succeed(cluster, calls[-2])
    assert cluster.nodes["d1"].status.state == "serving"


def test_joiner_that_has_the_weights_outlives_their_source():
    cluster = updated_cluster()
    cluster.kill("d0")
    cluster.run_until(lambda: cluster.nodes["d0"].alive and cluster.nodes["d0"].weights)
    cluster.controller.controller.on_gone("p0")  # this news overtakes the joiner's report
    cluster.kill("p0")
    cluster.controller.controller.advance(0)
    finish_exactly(cluster, submit(cluster, 1), weights=1)


def test_joiner_does_not_copy_a_node_that_has_yet_to_commit():
    cluster = Cluster(Setup(step_seconds=0.5))
    update = cluster.update(1)
    cluster.run_until(lambda: cluster.nodes["p0"].cluster_state.version.epoch)
    cluster.kill("d0")
    cluster.nodes["p0"].stop()
    cluster.finish(update)
    cluster.run_for(5)
    cluster.nodes["p0"].resume()
    finish_exactly(cluster, submit(cluster, 1), weights=1)
    cluster.check_ending()


def test_last_holder_is_never_evicted_and_the_pause_fails_instead():
    cluster = updated_cluster(prefill=0)
    (holder := cluster.nodes["d0"]).stop()
    cluster.finish(pause := cluster.pause("retract"))
    assert "d0 (silent for over 4 s) is the last holder" in str(pause.error)
    cluster.run_for(60)
    assert holder.alive and not cluster.controller.view.healthy
    holder.resume()
    finish_exactly(cluster, submit(cluster, 1), weights=1)
    cluster.check_ending()


def test_engine_with_no_holder_stays_unready_until_a_full_update():
    cluster = updated_cluster()
    cluster.kill("p0")
    cluster.kill("d0")
    waiting = submit(cluster, 1)
    cluster.run_for(30)
    assert not cluster.controller.view.healthy and "send a full update" in cluster.controller.view.problems[0]
    succeed(cluster, cluster.update(2))
    finish_exactly(cluster, waiting, weights=2)
    cluster.check_ending()


def test_node_that_restarts_during_an_update_joins_with_the_new_weights():
    cluster = updated_cluster(decode=2)
    slow = submit(cluster, 1, 4, 300)
    cluster.run_until(lambda: slow.tokens)
    update = cluster.update(2, "drain")
    cluster.run_until(lambda: cluster.controller.view.gate == "draining")
    cluster.kill("d1")
    succeed(cluster, update)
    cluster.run_until(cluster.is_whole)
    finish_exactly(cluster, *submit_many(cluster, range(4)), weights=2)
    cluster.check_ending()
