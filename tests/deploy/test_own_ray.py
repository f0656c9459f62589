"""An engine in the cluster that a plain `ray.init()` makes, on a host that has a network."""

import os
import subprocess
import sys

import pytest

from tests.deploy import on_head
from tests.deploy.hosts import ADDRESSES, three_hosts

pytestmark = [pytest.mark.skipif(os.geteuid() != 0, reason="needs root"), pytest.mark.programs("ip"), pytest.mark.long]

ENGINE = "rollouts"


def test_it_stays_on_loopback_even_when_a_host_joins(tmp_path, checkpoints):
    with three_hosts(tmp_path) as (head, newcomer, _):
        address = head.call(on_head.launch_in_own_ray, ENGINE, checkpoints[0].folder)
        assert address.startswith(ADDRESSES["head"])
        listening = head.call(on_head.inside, ENGINE, "decode-0", on_head.listening)
        assert "127.0.0.1" in listening
        assert len([ip for ip in listening if ip != "127.0.0.1"]) == 1  # Ray's own, which asks for its token

        newcomer.run(f'ray start --address {address} --node-ip-address "$HERE" --num-cpus 64')
        head.call(on_head.scale, ENGINE, 1)

        assert [node["host"] for node in head.call(on_head.serving_nodes, ENGINE).values()] == [ADDRESSES["head"]] * 2
        assert all(result.finish_reason.type == "length" for _, result in head.call(on_head.generate, ENGINE))
        assert head.call(on_head.inside, ENGINE, "decode-0", on_head.niceness) == {os.nice(0)}


def test_a_node_that_may_not_regain_its_priority_has_the_variable_named(tmp_path, checkpoints):
    program = f"""
from tests.deploy import on_head
on_head.launch_in_own_ray("{ENGINE}", "{checkpoints[0].folder}")
print("status:", *on_head.warnings("{ENGINE}"))
"""
    with three_hosts(tmp_path) as (head, *_):
        unprivileged = ["setpriv", "--bounding-set=-sys_nice", sys.executable, "-c", program]
        printed = head.start(*unprivileged, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()[0].decode()
    at_launch, in_status = (line for line in printed.splitlines() if "RAY_worker_niceness=0" in line)
    assert at_launch.startswith("Ray lowered the nodes' priority by 7")
    assert in_status == f"status: {at_launch}"
