import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid

import pytest
import ray

import pdray
from pdray.cli.main import main
from pdray.runtime import local_engines
from tests.engines import assert_sound, fresh_prompt, in_background, launch, wait_until
from tests.http import get, post
from tests.serving import PDRAY, assert_all_end, serving


def request(server, max_new_tokens):
    sampling = {"max_new_tokens": max_new_tokens, "ignore_eos": True}
    return post(server, "/generate", input_ids=fresh_prompt(100), sampling_params=sampling).json()["output_ids"]


@pytest.mark.programs("strace")
def test_a_private_cluster_stays_on_loopback_and_sigterm_lets_requests_finish(checkpoints, tmp_path):
    trace, name, config = tmp_path / "trace", uuid.uuid4().hex, tmp_path / "pdray.yaml"
    config.write_text(f"model: {checkpoints[0].folder}\nname: {name}\n")
    strace = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", trace]
    with serving("--config", config, command=[*strace, *PDRAY]) as server:
        assert [node["state"] for node in get(server, "/nodes").json()] == ["serving"] * 2
        assert len(request(server, 2)) == 2
        status = [*strace[:-1], f"{trace}-client", *PDRAY, "status", "--name", name]
        assert re.search(r"(?s)healthy.*\nNODE.*\nprefill-0 +serving", subprocess.check_output(status, text=True))
        status = json.loads(subprocess.check_output([*PDRAY, "status", "--name", name, "--json"]))
        assert (status["healthy"], [node["role"] for node in status["nodes"]]) == (True, ["prefill", "decode"])
        long = in_background(request, server, 1900)
        wait_until(lambda: get(server, "/nodes").json()[1]["steps"] > status["nodes"][1]["steps"])

        server.family[0].terminate()  # strace's child

        assert len(long.result()) == 1900
        assert server.process.wait(60) == 0
    assert_all_end(server.family)

    calls = [line for file in tmp_path.glob("trace*") for line in file.read_text().splitlines()]
    contacts = [line for line in calls if "bind(" not in line]
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', "\n".join(contacts)))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.long
def test_serve_logs_its_type_its_pool_and_its_throughput_and_ctrl_c_ends_everything(checkpoints, tmp_path):
    log, busy = tmp_path / "log", r" [1-9]\S* output and [1-9]\S* prefill tokens/s, .*% cache hits; .*; KV \d+% full\n"
    flags = ["--prefill", "0", "--device", "cpu", "--dtype", "float32", "--kv-tokens", "4096"]
    with log.open("w") as stderr, serving(checkpoints[0].folder, *flags, stderr=stderr) as server:
        wait_until(lambda: request(server, 50) and re.search(busy, log.read_text()))
        assert "runs in float32 on cpu, with KV pools of 4,096 tokens\n" in log.read_text()
        os.killpg(server.process.pid, signal.SIGINT)
        server.process.wait(60)
    assert_all_end(server.family)


@pytest.mark.long
def test_an_existing_cluster_is_used_and_left_running(shared_ray, checkpoints):
    name, address = uuid.uuid4().hex, ray.get_runtime_context().gcs_address
    # That cluster knows only loopback, so its drivers must too.
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "UCX_NET_DEVICES": "lo"}
    with serving(checkpoints[0].folder, "--address", address, "--name", name, env=environment) as server:
        assert server.family == []
        with pdray.connect(name) as engine:
            assert_sound(engine, checkpoints[0])
        with pytest.raises(pdray.LaunchError, match="already running"):
            launch(checkpoints[0], name=name)
    with pytest.raises(pdray.EngineUnavailableError):
        pdray.connect(name)


CLIENT = """
import sys, pdray, ray
engine = pdray.connect(sys.argv[1])
engine.pause_generation()
try:
    engine.generate([5])
except pdray.EngineUnavailableError:
    engine.close()
    print("told", ray.is_initialized())
"""


@pytest.mark.long
def test_a_client_is_told_when_its_engine_stops_and_leaves_that_cluster(checkpoints):
    name = uuid.uuid4().hex
    with serving(checkpoints[0].folder, "--prefill", "0", "--name", name) as server:
        client = subprocess.Popen([sys.executable, "-c", CLIENT, name], stdout=subprocess.PIPE, text=True)
        wait_until(lambda: get(server, "/nodes").json()[0]["load"])
        assert subprocess.check_output([*PDRAY, "stop", "--name", name, "--now"], text=True) == f"Stopped {name}\n"
        assert server.process.wait(60) == 0
    assert_all_end(server.family)
    assert (client.communicate(timeout=120)[0], client.returncode) == ("told False\n", 0)


@pytest.mark.long
def test_stop_frees_the_name_and_hardware_of_an_engine_whose_program_goes_on(shared_ray, checkpoints):
    name, before = uuid.uuid4().hex, reserved()
    with launch(checkpoints[0], prefill=0, name=name) as stopped:
        subprocess.run([*PDRAY, "stop", "--name", name], check=True)
        assert reserved() == before
        with pytest.raises(pdray.EngineUnavailableError):
            stopped.generate([5])
        with launch(checkpoints[0], prefill=0, name=name) as successor:
            stopped.close()
            assert name in local_engines.addresses()
            assert_sound(successor, checkpoints[0])


def test_detaching_needs_a_cluster_to_stay_on(capsys):
    assert main(["serve", "org/model", "--detach"]) == 2
    assert "--detach needs --address" in capsys.readouterr().err


def test_a_taken_port_is_one_line_on_the_terminal(checkpoints):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        run = subprocess.run([*PDRAY, "serve", checkpoints[0].folder, "--port", port], capture_output=True, text=True)
    assert run.returncode == 1
    assert re.fullmatch(rf"Starting .*\npdray: cannot listen .* port {port}: .*already in use.*\n", run.stderr)


def reserved():
    return {key for key, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"}


@pytest.mark.long
def test_a_launch_that_fails_says_why_and_leaves_no_actor(shared_ray, checkpoints, tmp_path):
    truncated = shutil.copytree(checkpoints[0].folder, tmp_path / "truncated")
    os.truncate(truncated / "model.safetensors", 10_000)
    cases = [
        (checkpoints[0], {"tp": 3}, "tp cannot be 3"),
        (tmp_path / "absent", {}, "absent.* is not a folder"),
        (truncated, {"prefill": 0}, "cannot read .*model.safetensors: it has 10,000 bytes"),
        (checkpoints[0], {"prefill": 0, "kv_tokens": 10**12}, "kv_tokens"),
    ]
    if not ray.cluster_resources().get("GPU"):
        cases.append((checkpoints[0], {"device": "cuda"}, "prefill-0 needs a host with GPU=1 free; .* has GPU=0"))
    before = reserved()
    for model, settings, message in cases:
        with pytest.raises(pdray.LaunchError, match=message):
            launch(model, name="doomed", **settings)
        wait_until(lambda: not [a for a in ray.util.list_named_actors(all_namespaces=True) if "doomed" in a["name"]])
        wait_until(lambda: reserved() == before)


def test_a_wrong_ray_address_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        run = subprocess.run([*PDRAY, "status", "--address", address], capture_output=True, text=True, timeout=60)
    assert (run.returncode, f"cannot join the Ray cluster at '{address}'" in run.stderr) == (1, True)
