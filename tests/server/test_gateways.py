"""Two gateways on one port, behind both keys. The last test ends the engine."""

import contextlib
import os
import signal
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import torch.distributed as dist

import pdray
from pdray.launcher.stop import finish_requests
from tests import http
from tests.engines import assert_sound, fresh_prompt, in_background, launch, total, wait_until
from tests.faults import inside, slow_steps
from tests.trainer import Trainer, ok

API, ADMIN = ({"Authorization": f"Bearer secret-{kind}"} for kind in ("api", "admin"))


@pytest.fixture(scope="module")
def served(shared_ray, checkpoints):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PDRAY_ADMIN_KEY", "secret-admin")
        engine = launch(checkpoints[0], prefill=0, port=0, gateways=2, api_key="secret-api")
    with engine:
        yield engine


def pids_of(engine):
    return [inside(engine, part, lambda _: os.getpid()) for part in ("gateway", "gateway-1")]


@pytest.fixture
def clients(served):
    """A connection to each gateway."""
    pids, found = pids_of(served), {}

    def connect():
        client = stack.enter_context(httpx.Client(base_url=served.url, headers=ADMIN, timeout=120))
        if (reply := client.get("/health")).status_code == 200:
            address = reply.extensions["network_stream"].get_extra_info("client_addr")
            (pid,) = [pid for pid in pids if address in [link.raddr for link in psutil.Process(pid).net_connections()]]
            found[pid] = client
        return len(found) == len(pids)

    with contextlib.ExitStack() as stack:
        wait_until(connect)
        yield list(found.values())


def generate(client, max_new_tokens, **more):
    sampling = {"max_new_tokens": max_new_tokens, "ignore_eos": True}
    return client.post("/generate", json={"input_ids": fresh_prompt(10), "sampling_params": sampling, **more}).json()


def test_keys_guard_their_routes_and_are_shown_nowhere(served):
    assert [http.get(served, "/flush_cache", headers=key).status_code for key in (API, ADMIN)] == [401, 200]
    shown = [http.get(served, path, headers=API).text for path in ("/server_info", "/nodes", "/openapi.json")]
    assert "tp_size" in shown[0]
    assert "secret" not in str([shown, served.status(), served._handle.connect().deployment])


def test_a_handles_metrics_need_the_key_beyond_loopback(served):
    with pdray.connect(served.name) as handle:
        wide, local = handle.serve_metrics(0, "0.0.0.0").replace("0.0.0.0", "127.0.0.1"), handle.serve_metrics(0)
        assert [httpx.get(wide, headers=key).status_code for key in ({}, API)] == [401, 200]
        assert [httpx.get(local, headers=host).status_code for host in ({}, {"Host": "other.example"})] == [200, 403]


def test_an_abort_and_a_scrape_work_through_the_other_gateway(served, clients):
    def aborts(client):
        lines = client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'outcome="abort"' in line)

    with slow_steps(served, "decode-0", 0.05):
        for sender, other in clients, clients[::-1]:
            request = in_background(generate, sender, 1500, rid="r")
            wait_until(lambda: total(served, "load") == 1)
            ok(other.post("/abort_request", json={"rid": "r"}))
            assert request.result()["meta_info"]["finish_reason"]["type"] == "abort"
    wait_until(lambda: [aborts(client) for client in clients] == [2, 2])


def test_an_update_in_buckets_may_take_each_step_through_another_gateway(served, clients, checkpoints, monkeypatch):
    def switch():
        clients.reverse()
        monkeypatch.setattr(http, "_client", clients[0])

    switch()
    trainer, items = Trainer(served), list(checkpoints[1].tensors().items())
    steps = [lambda: http.post(served, "/pause_generation"), lambda: http.post(served, "/begin_weight_update")]
    steps += [lambda part=part: trainer.send(items[part::2], weight_version="7") for part in range(2)]
    steps += [lambda: http.post(served, "/end_weight_update"), lambda: http.post(served, "/continue_generation")]
    for step in steps:
        switch()
        ok(step())
    dist.destroy_process_group(trainer.group)
    assert [generate(client, 1)["meta_info"]["weight_version"] for client in clients] == ["7", "7"]
    assert_sound(served, checkpoints[1])


def test_nothing_else_shares_the_port_unnoticed(served, checkpoints):
    port = urlsplit(served.url).port
    for gateways in 1, 2:
        with pytest.raises(pdray.LaunchError, match="in use"):
            launch(checkpoints[0], port=port, gateways=gateways)
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        wait_until(lambda: "another program listens" in str(served.status()["problems"]))
    wait_until(lambda: served.status()["healthy"])


def test_gateways_that_restart_while_their_port_is_taken_say_so_and_return(served, checkpoints):
    port = urlsplit(served.url).port

    def take_port():
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))

    for pid in pids_of(served):
        os.kill(pid, signal.SIGKILL)
    wait_until(take_port).close()
    with pytest.raises(pdray.LaunchError, match="in use"):
        launch(checkpoints[0], port=port, gateways=2)
    with take_port():
        wait_until(lambda: str(served.status()["problems"]).count(f"port {port}") == 2)
        assert not served.status()["healthy"]
    wait_until(lambda: served.status()["healthy"])
    wait_until(lambda: http.get(served, "/health").status_code == 200)


def test_draining_lets_the_requests_of_every_gateway_finish(served, clients):
    with slow_steps(served, "decode-0", 0.02):
        requests = [in_background(generate, *call) for call in zip(clients, (50, 120), strict=True)]
        wait_until(lambda: total(served, "load") == 2)
        finish_requests(served.name)
    assert [len(request.result()["output_ids"]) for request in requests] == [50, 120]
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{served.url}/live")
