"""Random clusters keep every promise under random faults."""

import os
import subprocess
import sys

import pytest

from pdray.sim import __main__ as command
from pdray.sim.chaos import run_seed
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import stall_a_write, submit_many, succeed


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_promises_hold_under_random_faults(first):
    command.main(["--first", str(first), "--seeds", "100"])


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(894, id="the last holder is silent as the engine wakes"),
        pytest.param(2094, id="the last holder comes back as an update begins on the nodes that would copy it"),
        pytest.param(10598, id="a group waits for a snapshot behind a later handoff"),
        pytest.param(16972, id="a dead trainer's update from disk replaces a later one"),
    ],
)
def test_promises_hold_in_rare_cases(seed):
    command.main(["--first", str(seed), "--seeds", "1"])


def test_promises_hold_with_64_nodes_of_each_role():
    cluster = Cluster(Setup(prefill=64, decode=64, transport="mixed", steps_in_flight=2, duplication=0.1))
    streams = [stall_a_write(cluster, 0)[0], *submit_many(cluster, range(256), 70, 20)]
    cluster.run_for(0.15)
    cluster.kill("p7")
    cluster.kill("d7")
    cluster.nodes["d9"].stop()
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.check_ending()
    assert all(stream.succeeded for stream in streams)


def test_seed_replays_alike_whatever_the_hash_seed():
    script = (
        "from pdray.sim.chaos import run_seed\n"
        "for cluster in map(run_seed, range(20)): print(cluster.now, [stream.outputs for stream in cluster.streams])"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": hash_seed})
        for hash_seed in "12"
    ]
    assert runs[0] == runs[1]


def test_command_names_the_seed_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(command, "run_seed", lambda seed: 1 / (seed - 7) and run_seed(seed))
    with pytest.raises(ZeroDivisionError):
        command.main(["--first", "6", "--seeds", "3"])
    assert "--first 7 --seeds 1" in capsys.readouterr().err
