"""Requests outlive nodes, controllers and changes of size."""

import pytest

from pdray.core.dispatcher import MAX_NODES_LOST, PLACEMENT_TIMEOUT
from pdray.protocol.errors import EngineUnavailableError
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, on_both_transports, submit, submit_many, succeed


def busy_cluster(seed=0, **setup):
    cluster = Cluster(Setup(decode=2, **setup), seed)
    streams = submit_many(cluster, range(2), 40, 60) + submit_many(cluster, range(2, 4), 40, 60, stream=False)
    cluster.run_until(lambda: streams[0].tokens and streams[1].tokens)
    return cluster, streams


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_requests_of_a_lost_node_go_on_from_the_tokens_delivered(fault):
    cluster, streams = busy_cluster()
    cluster.kill("d0") if fault == "kill" else cluster.nodes["d0"].stop()
    finish_exactly(cluster, *streams, within=10)
    cluster.check_ending()


def test_decode_nodes_prefill_for_themselves_while_no_prefill_node_serves():
    cluster = Cluster(Setup())
    cluster.kill("p0")
    cluster.run_until(lambda: cluster.controller.view.problems)
    assert cluster.controller.view.healthy and cluster.controller.view.problems == ("p0: its process has gone",)
    finish_exactly(cluster, submit(cluster, 1, 40, 2), within=0.25)


def test_request_that_kills_nodes_is_given_up():
    cluster = Cluster(Setup(prefill=0))
    poison = submit(cluster, 1, 4, 400)
    for _ in range(MAX_NODES_LOST):
        cluster.run_until(lambda: cluster.nodes["d0"].alive and cluster.nodes["d0"].plans)
        cluster.kill("d0")
    cluster.check_ending()
    assert poison.ending.message.startswith("given up")


def test_request_fails_when_no_node_comes_back():
    cluster = Cluster(Setup(prefill=0))
    succeed(cluster, cluster.update(1))
    cluster.kill("d0")
    cluster.finish(stream := submit(cluster, 1), within=PLACEMENT_TIMEOUT + 5)
    assert isinstance(stream.ending, EngineUnavailableError) and "send a full update" in str(stream.ending)


def test_requests_do_not_need_the_controller():
    cluster, streams = busy_cluster()
    cluster.kill_controller(restart_after=20)
    finish_exactly(cluster, *streams, submit(cluster, 9), within=5)
    cluster.check_ending()


def test_new_controller_recovers_the_pause_and_the_version():
    cluster, streams = busy_cluster()
    succeed(cluster, cluster.pause("in_place"), cluster.update(1))
    cluster.kill_controller()
    cluster.run_for(10)
    assert (cluster.controller.view.gate, cluster.controller.view.version.name) == ("in_place", "1")
    succeed(cluster, cluster.resume())
    cluster.check_ending()
    assert all(stream.succeeded for stream in streams)


@pytest.mark.parametrize("mode", ["drain", "retract"])
def test_pause_that_its_controller_never_confirmed_is_lifted(mode):
    cluster, streams = busy_cluster()
    pause = cluster.pause(mode)
    cluster.run_until(lambda: cluster.nodes["d0"].cluster_state.gate != "open")
    cluster.kill_controller()
    assert pause.error
    finish_exactly(cluster, *streams, submit(cluster, 9))
    cluster.check_ending()


@pytest.mark.parametrize("seed", range(5))
def test_new_controller_finishes_a_commit_that_one_node_has_heard_of(seed):
    cluster, streams = busy_cluster(seed)
    nodes = list(cluster.nodes.values())
    cluster.update(1)
    cluster.run_until(lambda: any(node.cluster_state.version.epoch for node in nodes))
    cluster.kill_controller()
    cluster.check_ending()
    assert [(node.alive, node.weights) for node in nodes] == [(True, 1)] * 3
    assert all(stream.succeeded for stream in streams)


def test_update_whose_controller_dies_before_the_commit_point_changes_nothing():
    cluster, streams = busy_cluster()
    cluster.update(1)
    cluster.run_until(lambda: all(node.status.staged_update for node in cluster.nodes.values()))
    cluster.kill_controller()
    finish_exactly(cluster, *streams)
    cluster.check_ending()


def test_new_controller_kills_a_node_that_its_predecessor_only_evicted(monkeypatch):
    cluster, streams = busy_cluster()
    (silent := cluster.nodes["p0"]).stop()
    monkeypatch.setattr(cluster.controller.controller.membership, "take_victims", list)
    cluster.run_until(lambda: cluster.nodes["d0"].cluster_state.is_evicted(silent.id))
    cluster.kill_controller()
    succeed(cluster, cluster.pause("retract"), within=10)
    assert not silent.alive
    succeed(cluster, cluster.resume())
    finish_exactly(cluster, *streams)


def test_successor_that_hangs_before_it_reports_is_replaced():
    cluster = Cluster(Setup())
    cluster.kill("p0")
    cluster.run_until(lambda: cluster.nodes["p0"].alive)
    cluster.nodes["p0"].stop()
    cluster.run_until(cluster.is_whole, within=130)


@on_both_transports
def test_nodes_come_and_go_under_load_without_a_retry(transport):
    cluster, streams = busy_cluster(transport=transport)
    succeed(cluster, cluster.add_node("p1", "prefill"), within=1)
    streams += submit_many(cluster, range(4, 12))
    for name in ["p0", "d0"]:
        succeed(cluster, cluster.remove_node(name))
    finish_exactly(cluster, *streams)
    assert all(len({output.key for output in stream.outputs}) == 1 for stream in streams)
    cluster.check_ending()
    assert sorted(cluster.nodes) == ["d1", "p1"]
