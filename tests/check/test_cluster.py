"""The check on hosts that have networks and temporary folders of their own."""

import json
import os

import pytest

from tests.deploy.hosts import ADDRESSES, documented, three_hosts
from tests.engines import in_background

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root"),
    pytest.mark.programs("ip", "tc"),
]
PREFILL, DECODE = ADDRESSES["prefill"], ADDRESSES["decode"]


def test_it_tries_the_hosts_that_would_serve_and_fails_only_their_slow_link(tmp_path):
    with three_hosts(tmp_path) as (head, *workers):
        head.run(documented("On the head"))
        for joining in [in_background(worker.run, documented("On each other host")) for worker in workers]:
            joining.result()
        for worker in workers:
            worker.run("tc qdisc add dev eth0 root tbf rate 20mbps burst 100kb limit 8mb")
        flags = "--device cpu --prefill-labels pool=prefill --decode-labels pool=decode"
        head.run(f'TMPDIR=/tmp/ray pdray check --json --address "$HEAD:6379" {flags} >report.json', status=1)
        assert not any("pdray-check" in host.run("ls /tmp/ray") for host in (head, *workers))
    report = json.loads((head.home / "report.json").read_text())
    lines = {line["name"]: line for line in report["checks"]}

    assert set(report["hosts"]) == {PREFILL, DECODE}
    (failure,) = (line for line in lines.values() if line["outcome"] == "failed")
    assert failure["name"] == f"link {PREFILL} to {DECODE}"
    assert "over tcp/eth0" in failure["why"] and "the hosts' fastest interface" in failure["advice"]
    for name in f"kernel silu_mul on {PREFILL}", f"kernel silu_mul on {DECODE}", "update from disk", "killed node":
        assert lines[name]["outcome"] == "passed"
