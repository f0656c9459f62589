"""The heaviest requests that the limits allow, and those just past them, beside another client's stream."""

import contextlib
import json
import os
import threading

import httpx
import psutil
import pytest

from tests.engines import in_background, launch, total, wait_until
from tests.faults import inside
from tests.models import save_random_model
from tests.trained_tokenizers import save_tokenizer, train_tokenizer

CONTEXT = 1 << 16
LETTER = str(train_tokenizer("byte_level").token_to_id("a"))
HEADROOM = 1 << 30  # of memory, for each process
LONGEST_STALL = 1.0  # in processor seconds of a process on the stream's path, which other programs cannot stretch


def body(prompts=(5,), *, params=None, **fields):
    sampling = {"max_new_tokens": 1, "ignore_eos": True} | (params or {})
    return {"text" if isinstance(prompts, str) else "input_ids": prompts, "sampling_params": sampling} | fields


def scored(n, max_new_tokens, top, **fields):
    """It asks for the scores, which is what is budgeted, but the timeout spares making them all."""
    params = {"n": n, "max_new_tokens": max_new_tokens}
    return body(params=params, return_logprob=True, top_logprobs_num=top, timeout=1, **fields)


def stops(count, length):
    """They begin as the output does."""
    stop = ["a" * (length - 3) + f"{number:03}" for number in range(count)]
    return body(params={"n": 32, "max_new_tokens": 32, "stop": stop, "logit_bias": {LETTER: 100}})


def many_prompts(count, **fields):
    return body([[5]] * count, params={"stop_token_ids": [7] * 1_000_000}, wait_for_room=True, **fields)


# Each gives the body that is this far past a limit, and how many results that limit allows.
LIMITS = {
    "prompts times n is over": (lambda more: many_prompts(16_384 + more, timeout=1), 16_384),
    "n must be": (lambda more: body([5] * 16_000, params={"n": 4096 + more}, wait_for_room=True, timeout=3), 4096),
    "prompt tokens times n": (lambda more: body([6] * (16_384 + more), params={"n": 4096}, timeout=3), 4096),
    "logprobs for each token": (lambda more: scored(64, 2048, 255 + more), 64),
    "top_logprobs_num must be": (lambda more: scored(8, 8192, 256 + more), 8),
    "token_ids_logprob has": (lambda more: scored(8, 2048, 0, token_ids_logprob=[5] * (1024 + more)), 8),
    "logprob_start_len asks": (
        lambda more: body([7] * (4097 + more), return_logprob=True, logprob_start_len=0, token_ids_logprob=[5] * 1023),
        1,
    ),
    "stop has 257 strings": (lambda more: stops(256 + more, 1024), 32),
    "stop has 1,025 characters": (lambda more: stops(1, 1024 + more), 32),
    "stop tokens times n": (
        lambda more: body([[5]] * (2 + more), params={"n": 4096, "stop_token_ids": list(range(512))}, timeout=1),
        8192,
    ),
}


@pytest.fixture(scope="module")
def served(shared_ray, tmp_path_factory):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = save_random_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT, **shape)
    with launch(save_tokenizer(folder, "byte_level"), port=0, kv_tokens=1 << 19, max_queued_requests=16_384) as engine:
        yield engine


def capped_processes(engine):
    pids = [inside(engine, "gateway", lambda _: os.getpid()), *(node["pid"] for node in engine.nodes())]
    processes = list(map(psutil.Process, pids))
    for process in processes:
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + HEADROOM,) * 2)
    return processes


@contextlib.contextmanager
def bystander(engine, processes):
    """Yields a function that gives the stream's longest stall since it was last called."""
    stalls, stop = [], threading.Event()

    def seconds():
        return [sum(process.cpu_times()[:2]) for process in processes]

    def read():
        request = {"prompt": [9], "max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{engine.url}/v1/completions", json=request, timeout=120) as reply:
            before = seconds()
            for _ in reply.iter_raw():
                now = seconds()
                stalls.append(max(new - old for old, new in zip(before, now, strict=True)))
                before = now
                if stop.is_set():
                    return
        pytest.fail("the bystander's stream ended")

    def longest_stall():
        count = len(stalls)
        wait_until(lambda: len(stalls) > count + 1 or (reading.done() and reading.result()))
        longest, stalls[:] = max(stalls), []
        return longest

    reading = in_background(read)
    try:
        longest_stall()
        yield longest_stall
    finally:
        stop.set()
    reading.result()


def send(engine, content, timeout=120):
    return httpx.post(f"{engine.url}/generate", content=content, timeout=timeout)


@pytest.mark.long
def test_no_request_at_or_past_a_limit_harms_a_bystander(served):
    (gateway, prefill, decode), stalls = capped_processes(served), {}
    with bystander(served, [gateway, decode]) as longest_stall:
        for refusal, (make, num_results) in LIMITS.items():
            past = send(served, json.dumps(make(1)))
            assert (past.status_code, refusal in past.text) == (400, True), past.text[:300]
            at_edge = send(served, json.dumps(make(0)))
            assert (at_edge.status_code, at_edge.content.count(b'"meta_info"')) == (200, num_results), refusal
            stalls[refusal] = longest_stall()

        assert send(served, json.dumps(scored(8, 32_768, 20))).status_code == 200
        assert send(served, json.dumps(body("a b" * (64 * CONTEXT // 3)))).status_code == 400
        stalls["the longest text"] = longest_stall()
        assert send(served, b'{"input_ids": [%b5]}' % (b"5," * 15_000_000)).status_code == 413
        stalls["a body of tiny items"] = longest_stall()

        content = json.dumps(many_prompts(16_384))
        for leaver in [in_background(send, served, content, httpx.Timeout(120, read=1)) for _ in range(6)]:
            assert isinstance(leaver.exception(), httpx.ReadTimeout)
        wait_until(lambda: total(served, "load") == 1)
        stalls["callers who leave"] = longest_stall()
    assert {name: stall for name, stall in stalls.items() if stall > LONGEST_STALL} == {}
    assert [node["pid"] for node in served.nodes()] == [prefill.pid, decode.pid]
