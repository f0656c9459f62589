"""A request that is huge, or that overflows the model's type, harms no other."""

import itertools
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import http
from tests.engines import fresh_prompt, in_background, launch, params, total, wait_until
from tests.models import save_random_model

pytestmark = pytest.mark.long

OVERFLOWS = 0


@pytest.fixture(scope="module")
def engine(shared_ray, tmp_path_factory):
    """In float16, whose last hidden state overflows at one token and leaves the KV finite."""
    folder = save_random_model(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][OVERFLOWS] = 100 * torch.eye(64)[0]
    tensors["model.norm.weight"][0], tensors["lm_head.weight"][:, 0] = 1e4, 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with launch(folder, dtype="float16", port=0, kv_tokens=1 << 17, max_queued_requests=8192) as engine:
        yield engine


def test_thousands_of_samples_of_long_prompts_cost_no_node_and_no_bystander(engine):
    pids, sent = [node["pid"] for node in engine.nodes()], total(engine, "kv_bytes_sent")
    safe = {"logit_bias": {OVERFLOWS: -100}}
    stream = engine.stream(fresh_prompt(8), params(30_000, **safe))
    next(stream)
    heavy = [in_background(engine.generate, fresh_prompt(16_000), params(1, n=4096)) for _ in range(2)]
    arrivals = [time.monotonic()]
    while not all(call.done() for call in heavy):
        assert next(stream).finish_reason is None
        arrivals.append(time.monotonic())
    stream.close()
    longest = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    print(f"the bystander's longest pause in {arrivals[-1] - arrivals[0]:.0f} s was {longest:.2f} s")

    assert [[result.finish_reason.type for result in call.result()] for call in heavy] == [["length"] * 4096] * 2
    assert [node["pid"] for node in engine.nodes()] == pids
    assert total(engine, "kv_bytes_sent") - sent == 2 * 16_000 * 256, "each prompt is handed off once"
    wait_until(lambda: not total(engine, "pages_in_use"))


@pytest.mark.parametrize("length", [20, 200], ids=["on the decode node", "on the prefill node"])
def test_overflow_within_a_prompt_is_an_abort_that_says_so(engine, length):
    prompt = fresh_prompt(length)
    (sound,) = engine.generate(prompt, params(1), logprob_start_len=0)
    prompt[7] = OVERFLOWS
    (result,) = engine.generate(prompt, params(1), logprob_start_len=0)
    reply = http.post(engine, "/v1/completions", prompt=prompt, max_tokens=1, echo=True, logprobs=0)

    assert (sound.finish_reason.type, result.finish_reason.type) == ("length", "abort")
    assert "not finite for prompt token 8" in result.finish_reason.message
    assert "not finite for prompt token 8" in reply.text
