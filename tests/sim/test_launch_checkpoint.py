"""No node serves other weights under the launch's version, whatever becomes of the launch checkpoint."""

import pytest

from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from pdray.sim.weight_store import LAUNCH_FOLDER
from tests.sim.stories import finish_exactly, submit, succeed


@pytest.fixture
def cluster():
    cluster = Cluster(Setup())
    cluster.run_until(cluster.is_whole)
    cluster.world.checkpoints[LAUNCH_FOLDER] = lambda: 7
    return cluster


def test_a_successor_copies_a_peer_and_not_the_folder(cluster):
    cluster.kill("d0")
    cluster.run_for(0.1)
    cluster.run_until(cluster.is_whole)
    finish_exactly(cluster, submit(cluster, 1))


@pytest.mark.parametrize("controller_too", [False, True])
def test_with_no_peer_the_engine_says_why_it_is_unready_until_a_full_update(cluster, controller_too):
    for name in list(cluster.nodes):
        cluster.kill(name)
    if controller_too:
        cluster.kill_controller()
    cluster.run_for(60)
    view = cluster.controller.view
    assert not view.healthy
    assert sum("it was saved over" in problem for problem in view.problems) == len(cluster.nodes)

    succeed(cluster, cluster.update(1))
    finish_exactly(cluster, submit(cluster, 1), weights=1)
    cluster.check_ending()
