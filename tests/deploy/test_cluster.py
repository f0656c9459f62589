"""Follows docs/deploy.md on three hosts, which these tests share. The last one stops the engine."""

import os
import re
import subprocess
import time

import pytest

from pdray.protocol.settings import Demand
from tests.deploy import on_head
from tests.deploy.hosts import ADDRESSES, documented, three_hosts
from tests.engines import assert_matches, in_background, wait_until

pytestmark = [pytest.mark.skipif(os.geteuid() != 0, reason="needs root"), pytest.mark.programs("ip")]

ENGINE = "rollouts"
NODE_TIMEOUT = 8
OWN_DEVICE = "export NCCL_IB_HCA=of-$POOL\n"
FEW_FILES = "ulimit -Sn 1024\n"
SETTINGS = f"""
device: cpu
dtype: float32
kv_tokens: 4096
node_timeout: {NODE_TIMEOUT}
prefill_labels: pool=prefill
decode_labels: pool=decode
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, checkpoints):
    with three_hosts(tmp_path_factory.mktemp("hosts")) as (head, *workers):
        head.run(OWN_DEVICE + documented("On the head"))
        join = FEW_FILES + OWN_DEVICE + documented("On each other host")
        for joining in [in_background(worker.run, join) for worker in workers]:
            joining.result()
        (head.home / "pdray.yaml").write_text(f"model: {checkpoints[0].folder}{SETTINGS}")
        printed = head.run("export NCCL_DEBUG=WARN\n" + documented("Launch"))
        assert re.search(rf"Serving at http://{ADDRESSES['head']}:30000 .*\n.*healthy", printed)
        head.call(on_head.join)
        yield head, *workers


@pytest.fixture
def head(hosts):
    return hosts[0]


def kv_received(head):
    return head.call(on_head.serving_nodes, ENGINE)["decode-0"]["kv_bytes_received"]


def wait_for_handoffs(head):
    before = kv_received(head)
    wait_until(lambda: kv_received(head) > before)


def wait_for_recovery(head):
    def is_whole():
        return len(head.call(on_head.serving_nodes, ENGINE)) == 2 and not head.call(on_head.problems, ENGINE)

    wait_until(is_whole, timeout=180)
    wait_for_handoffs(head)


def assert_exact(served, checkpoint):
    assert served
    for prompt, result in served:
        assert len(result.token_ids) == 8
        assert_matches(checkpoint.oracle, prompt, result)


def test_kv_crosses_between_the_hosts_that_the_labels_name(hosts, checkpoints):
    head, prefill, decode = hosts
    nodes = head.call(on_head.serving_nodes, ENGINE)
    assert [nodes[f"{role}-0"]["host"] for role in ("prefill", "decode")] == [ADDRESSES["prefill"], ADDRESSES["decode"]]

    assert_exact(head.call(on_head.generate, ENGINE), checkpoints[0])

    sockets = decode.run(f"ss --tcp --info dst {ADDRESSES['prefill']}")
    assert sum(map(int, re.findall(r"bytes_received:(\d+)", sockets))) >= kv_received(head) > 100_000
    for host in prefill, decode:
        assert "172.17.0.1" not in host.run("ss --tcp --listening --numeric")


def test_a_node_has_the_launchs_variables_and_its_own_hosts(head):
    variables = head.call(on_head.variables, ENGINE, "decode-0")
    assert (variables["NCCL_DEBUG"], variables["NCCL_IB_HCA"]) == ("WARN", "of-decode")


def test_a_node_has_its_hosts_priority_and_every_file_that_it_may(head):
    assert head.call(on_head.inside, ENGINE, "decode-0", on_head.niceness) == {os.nice(0)}
    soft, hard = head.call(on_head.inside, ENGINE, "decode-0", on_head.file_limits)
    assert soft == hard
    assert head.call(on_head.warnings, ENGINE) == []


def test_each_rank_sees_its_own_gpu_under_a_trainer_that_chooses_gpus_itself(head):
    trainers, first, second = head.call(on_head.gpus_seen_under_a_trainer)
    assert trainers is None
    assert first != second
    assert {first, second} < {"0", "1", "2"}


def test_no_request_is_lost_when_the_prefill_host_is_cut_off_and_comes_back(head, checkpoints):
    head.call(on_head.begin_load, ENGINE)
    wait_for_handoffs(head)
    wait_until(lambda: head.call(on_head.rates, ENGINE)["output_tokens_per_second"] > 0)

    head.run("ip link set dev prefill down")
    try:
        wait_until(lambda: any("prefill-0" in problem for problem in head.call(on_head.problems, ENGINE)))
        steps = head.call(on_head.serving_nodes, ENGINE)["decode-0"]["steps"]
        wait_until(lambda: head.call(on_head.serving_nodes, ENGINE)["decode-0"]["steps"] > steps + 8)
    finally:
        head.run("ip link set dev prefill up")

    wait_for_recovery(head)
    assert_exact(head.call(on_head.end_load), checkpoints[0])
    wait_until(lambda: not any(node["pages_in_use"] for node in head.call(on_head.serving_nodes, ENGINE).values()))


@pytest.mark.long
@pytest.mark.parametrize(
    ("cut", "restore"),
    [
        ("ip link set dev decode down", "ip link set dev decode up"),
        tuple(f"for host in prefill decode; do bridge link set dev $host isolated {to}; done" for to in ("on", "off")),
    ],
    ids=["decode-host", "between-the-nodes"],
)
def test_no_request_is_lost_when_another_link_is_cut(head, checkpoints, cut, restore):
    head.call(on_head.begin_load, ENGINE)
    wait_for_handoffs(head)

    head.run(cut)
    time.sleep(NODE_TIMEOUT + 6)
    head.run(restore)

    wait_for_recovery(head)
    assert_exact(head.call(on_head.end_load), checkpoints[0])
    wait_until(lambda: not any(node["pages_in_use"] for node in head.call(on_head.serving_nodes, ENGINE).values()))


@pytest.mark.long
def test_a_node_whose_host_is_lost_comes_back_on_a_new_one_with_the_latest_weights(hosts, checkpoints):
    head, prefill, _ = hosts
    head.call(on_head.update_weights, ENGINE, checkpoints[1].folder / "model.safetensors")
    head.call(on_head.begin_load, ENGINE)
    wait_for_handoffs(head)

    prefill.kill_programs()
    wait_until(lambda: head.call(on_head.problems, ENGINE))
    prefill.run(documented("On each other host"))

    wait_for_recovery(head)
    assert_exact(head.call(on_head.end_load), checkpoints[1])


@pytest.mark.long
def test_status_names_rays_memory_monitor_when_it_kills_a_node(hosts):
    head, prefill, _ = hosts
    always_too_full = "export RAY_memory_usage_threshold=0.001 RAY_memory_monitor_refresh_ms=8000\n"
    cause = f"prefill-0: Ray's memory monitor killed it .* {ADDRESSES['prefill']} ran low on memory"

    prefill.kill_programs()
    prefill.run(always_too_full + documented("On each other host"))
    wait_until(lambda: re.search(cause, "\n".join(head.call(on_head.problems, ENGINE))), timeout=120)

    prefill.kill_programs()
    prefill.run(documented("On each other host"))
    wait_until(lambda: not head.call(on_head.problems, ENGINE), timeout=180)


@pytest.mark.long
def test_a_detached_engine_can_be_scaled(head):
    head.call(on_head.scale, ENGINE, 2)
    assert head.call(on_head.serving_nodes, ENGINE)["prefill-1"]["host"] == ADDRESSES["prefill"]
    head.call(on_head.scale, ENGINE, 1)
    assert head.call(on_head.holders) == ([ENGINE], 2)


def test_two_engines_never_get_the_same_gpu(head):
    first = dict.fromkeys("abc", Demand(labels=(("pool", "decode"),))), 2
    second = {"wide": Demand(2, resources=(("prefill_slot", 1),)), "d": Demand(), "e": Demand()}, None

    given = head.call(on_head.gpus_given, first, second)

    assert given["a"] == given["c"]
    assert len({gpu for gpus in given.values() for gpu in gpus}) == 6
    assert {host for node in "abc" for host, _ in given[node]} == {ADDRESSES["decode"]}
    assert [host for host, _ in given["wide"]] == [ADDRESSES["prefill"]] * 2


@pytest.mark.parametrize(
    ("demand", "message"),
    [
        (Demand(labels=(("pool", "decod"),)), "labelled pool=decod; the hosts have pool=decode, pool=prefill"),
        (Demand(4, (("pool", "decode"),)), f"with GPU=4 free; the closest, {ADDRESSES['decode']}, has GPU=3"),
    ],
)
def test_a_placement_that_cannot_be_met_says_what_is_missing(head, demand, message):
    assert message in head.call(on_head.refusal, demand)


def test_a_placement_waits_while_the_autoscaler_brings_a_host(head):
    waited, (message,) = head.call(on_head.wait_for_autoscaler)
    assert waited
    assert re.fullmatch("waiting for Ray's autoscaler, .* with GPU=3 free.*", message)


def test_a_name_that_is_taken_is_refused(head):
    assert f"an engine named '{ENGINE}' is already running" in head.run(documented("Launch"), status=1)


@pytest.mark.long
def test_a_launch_that_fails_after_its_command_was_killed_frees_its_name(head):
    flags = "--config pdray.yaml --address auto --port 0 --name doomed --decode-labels pool=none --detach"
    pid = head.run(f"pdray serve {flags} >/dev/null 2>&1 & echo $!")
    wait_until(lambda: "doomed" in head.call(on_head.holders)[0])
    head.run(f"kill -KILL {pid}")
    wait_until(lambda: head.call(on_head.holders) == ([ENGINE], 2), timeout=90)


@pytest.mark.long
def test_stop_ends_a_detached_launch_that_is_under_way(head):
    flags = ["--config", head.home / "pdray.yaml", "--address", "auto", "--port", "0", "--name", "early", "--detach"]
    serve = head.start("pdray", "serve", *flags)
    wait_until(lambda: head.call(on_head.holders)[1] > 2)
    head.run("pdray stop --address auto --name early --now")
    serve.wait(60)
    wait_until(lambda: head.call(on_head.holders) == ([ENGINE], 2))


@pytest.mark.long
def test_stop_ends_one_engine_and_leaves_the_other(hosts, checkpoints):
    head, _, decode = hosts
    address, other = f"{ADDRESSES['head']}:6379", f"{ENGINE}-2"
    flags = ["--config", head.home / "pdray.yaml", "--prefill", "0", "--address", "auto", "--name", other]
    serve = decode.start("pdray", "serve", *flags, stdout=subprocess.PIPE)
    assert serve.stdout.readline().startswith(b"Serving")
    assert f"pass one of these names: {ENGINE}, {other}" in head.run(f"pdray stop --address {address}", status=1)

    head.run(f"pdray stop --address {address} --name {other} --now")

    assert serve.wait(30) == 0
    wait_until(lambda: head.call(on_head.holders) == ([ENGINE], 2), timeout=5)
    head.call(on_head.update_weights, ENGINE, checkpoints[0].folder / "model.safetensors")
    assert_exact(head.call(on_head.generate, ENGINE), checkpoints[0])


def test_stop_frees_all_that_a_detached_engine_held(head):
    head.run(documented("Stop"))
    wait_until(lambda: head.call(on_head.holders) == ([], 0), timeout=5)
    assert "no engine is running in this Ray cluster" in head.run("pdray stop --address auto", status=1)
