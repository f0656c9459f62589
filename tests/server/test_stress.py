"""Generated requests and many streams, on a small model with a real tokenizer."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from transformers import AutoTokenizer

from tests.engines import SMOL, fresh_prompt, in_background, launch, params, total, wait_until
from tests.http import get, post
from tests.models import save_random_model

BESIDE_A_STREAM = "^/(generate|(inference/)?v1/.*|(de)?tokenize|.*_info|workers|nodes|health.*|get_.*|version)$"
# These pause or abort by design. Left out are one that dials the address that it is given, and the 501s.
CONTROL = "^/((pause|continue|abort|flush|reset|begin|end|destroy).*|resume|update_weights?(|_version|_from_dis.*))$"
ENDS = list(range(0, 49152, 4))  # so that a generated request is over in a few steps


@pytest.fixture(scope="module")
def served(shared_ray, tmp_path_factory):
    folder = save_random_model(
        tmp_path_factory.mktemp("worded"),
        vocab_size=49152,
        hidden_size=16,
        max_position_embeddings=128,
        eos_token_id=ENDS,
    )
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    with launch(folder, port=0, served_model_name="small", min_handoff_tokens=8) as engine:
        yield engine


def fuzz(engine, routes, folder):
    """Returns the routes that answered some request with a 200."""
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{engine.url}/openapi.json", "--seed", "1"]
    command += ["--include-path-regex", routes, "--checks", "not_a_server_error", "--max-examples", "40"]
    command += ["--report-har-path", "calls.har", "--phases", "examples,coverage,fuzzing"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    calls = json.loads((folder / "calls.har").read_text())["log"]["entries"]
    return {urlsplit(call["request"]["url"]).path for call in calls if call["response"]["status"] == 200}


@pytest.mark.long
def test_generated_control_calls_find_no_500(served, tmp_path):
    before = served.weights_checksums()
    assert fuzz(served, CONTROL, tmp_path) >= {"/pause_generation", "/update_weight_version"}
    post(served, "/continue_generation")
    assert (served.status()["gate"], served.weights_checksums()) == ("open", before)


@pytest.mark.long
def test_generated_checks_of_the_weights_find_no_500(served, tmp_path):
    """Apart from the others, as one of its actions drops the weights."""
    before, folder = served.weights_checksums(), get(served, "/model_info").json()["model_path"]
    try:
        assert fuzz(served, "^/weights_checker$", tmp_path) == {"/weights_checker"}
    finally:
        served.update_weights_from_disk(folder)
    assert (served.status()["gate"], served.weights_checksums()) == ("open", before)


def test_generated_requests_find_no_500_and_harm_no_neighbour(served, tmp_path):
    prompt, seeded, stop = fresh_prompt(20), params(20, temperature=0), threading.Event()
    (expected,) = served.generate(prompt, seeded)
    pids = [node["pid"] for node in served.nodes()]

    def neighbour():
        streams = []
        while not stop.wait(0.2):
            streams.append([token for piece in served.stream(prompt, seeded) for token in piece.token_ids])
        return streams

    streams = in_background(neighbour)
    try:
        accepted = fuzz(served, BESIDE_A_STREAM, tmp_path)
        for action in ["checksum", "snapshot", "compare"] * 10:
            assert post(served, "/weights_checker", action=action).status_code == 200
    finally:
        stop.set()

    assert accepted >= {"/generate", "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"}
    assert streams.result()
    assert all(stream == expected.token_ids for stream in streams.result())
    assert [node["pid"] for node in served.nodes()] == pids


def test_a_thousand_streams_at_once_all_complete(served):
    address = urlsplit(served.url)

    async def stream():
        body = {"input_ids": fresh_prompt(12), "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
        content = json.dumps(body | {"stream": True}).encode()
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(b"POST /generate HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
        *_, last, done = (await reader.read()).split(b"data: ")
        writer.close()
        return len(json.loads(last)["output_ids"]), done

    async def all_streams():
        return await asyncio.gather(*(stream() for _ in range(1024)))

    served.pause_generation()  # so that all are open before any ends
    streams = in_background(asyncio.run, all_streams())
    wait_until(lambda: streams.done() or total(served, "load") == 1024)
    served.continue_generation()
    assert streams.result() == [(4, b"[DONE]\n\n")] * 1024


def test_tokenising_holds_up_no_other_request(smol):
    text = " ".join(map(str, range(80_000)))
    tokenising = [in_background(post, smol, "/tokenize", prompt=text) for _ in range(2)]
    answered = itertools.takewhile(lambda _: not all(call.done() for call in tokenising), itertools.count())
    statuses = [get(smol, "/health").status_code for _ in answered]
    assert [call.result().json()["count"] > 400_000 for call in tokenising] == [True, True]
    assert set(statuses) == {200}
    assert len(statuses) > 10  # had it run on the event loop, only a few could have slipped in
