"""SGLang's own router in front of two engines."""

import contextlib
import socket
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from tests.clients.environment import BIN, variables
from tests.engines import TOLERANCE, fresh_prompt, in_background, node_named, total, wait_until
from tests.faults import slow_steps
from tests.http import events, get, post

pytestmark = pytest.mark.clients

MESSAGES = [{"role": "user", "content": "Name a colour."}]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def healthy_workers(router):
    with contextlib.suppress(httpx.TransportError):
        return {worker["url"] for worker in get(router, "/workers").json()["workers"] if worker["is_healthy"]}


@pytest.fixture(scope="module")
def router(pair, tmp_path_factory):
    """The first engine is named on the command line. The second is added as slime adds it."""
    port, metrics_port = free_ports(2)
    router = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    command = [BIN / "python", "-m", "sglang_router.launch_router", "--worker-urls", pair[0].url]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port), "--log-level", "warn"]
    command += ["--policy", "round_robin", "--disable-retries"]  # a retry would hide a failure
    with subprocess.Popen(command, env=variables(tmp_path_factory.mktemp("router"))) as process:
        try:
            wait_until(lambda: healthy_workers(router) == {pair[0].url})
            post(router, "/workers", url=pair[1].url, worker_type="regular").raise_for_status()
            wait_until(lambda: healthy_workers(router) == {engine.url for engine in pair})
            yield router
        finally:
            process.kill()


def body(prompt, max_new_tokens):
    sampling = {"max_new_tokens": max_new_tokens, "ignore_eos": True, "no_stop_trim": True, "top_k": -1}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def answer(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_exact(checkpoint, prompt, output):
    logprobs, tokens, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
    assert logprobs == pytest.approx(checkpoint.oracle.logprobs(prompt, tokens), abs=TOLERANCE)


def test_the_router_learns_each_engines_model(router, engines, weights):
    workers = answer(get(router, "/workers"))["workers"]
    assert [(worker["model_id"], worker["worker_type"]) for worker in workers] == [
        (str(weights[0].folder), "regular")
    ] * 2


def test_the_router_spreads_requests_over_both_engines(router, engines, weights):
    engines[1].update_weights_from_disk(weights[1].folder, "other")
    served_by = []
    for prompt in [fresh_prompt(80) for _ in range(4)]:
        output = answer(post(router, "/generate", **body(prompt, 8)))
        served_by.append(["default", "other"].index(output["meta_info"]["weight_version"]))
        assert_exact(weights[served_by[-1]], prompt, output)
    assert sorted(served_by) == [0, 0, 1, 1]


def test_a_stream_passes_through_the_router(router, engines, weights):
    prompt = fresh_prompt(80)
    *_, last = events(post(router, "/generate", **body(prompt, 8), stream=True))
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 8}
    assert_exact(weights[0], prompt, last)


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/completions", {"prompt": "The sky is"}), ("/v1/chat/completions", {"messages": MESSAGES})],
)
def test_openai_requests_get_the_same_answer_through_the_router(router, engines, weights, path, fields):
    request = {"model": str(weights[0].folder), "max_tokens": 8, "temperature": 0} | fields
    direct, routed = (answer(post(server, path, **request)) for server in (engines[0], router))
    assert routed["choices"] == direct["choices"]
    assert routed["usage"]["completion_tokens"] == 8


def test_a_refusal_keeps_its_message_through_the_router(router, engines):
    reply = post(router, "/generate", **body([10**6], 1))
    assert reply.status_code == 400
    assert reply.json() == post(engines[0], "/generate", **body([10**6], 1)).json()


def test_aborts_sent_to_the_routers_workers_return_the_tokens_so_far(router, engines, weights):
    prompt = fresh_prompt(20)
    with slow_steps(engines[0], "decode-0", 0.05), slow_steps(engines[1], "decode-0", 0.05):
        steps = [node_named(engine, "decode-0")["steps"] for engine in engines]
        requests = [in_background(post, router, "/generate", **body(prompt, 1000)) for _ in engines]
        wait_until(lambda: all(node_named(e, "decode-0")["steps"] > n + 3 for e, n in zip(engines, steps, strict=True)))
        for url in healthy_workers(router):
            answer(httpx.post(f"{url}/abort_request", json={"abort_all": True}))
    for request in requests:
        output = answer(request.result())
        assert output["meta_info"]["finish_reason"]["type"] == "abort"
        assert_exact(weights[0], prompt, output)
    wait_until(lambda: not any(total(engine, "load") for engine in engines))
