"""What the tests on real Ray and UCX share."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from unittest import mock

import numpy as np
from safetensors.torch import load_file

import pdray
from tests.models import Oracle
from tests.version_oracle import TOLERANCE, error_whichever_way_ties_fell

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSPORTS = {"direct": {}, "tcp": {"UCX_TLS": "tcp"}}

_random = random.Random(0)


class Checkpoint:
    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def oracle(self):
        return Oracle(self.folder)

    def tensors(self):
        return load_file(self.folder / "model.safetensors")


def launch(model, transport="direct", **settings):
    with mock.patch.dict(os.environ, TRANSPORTS[transport]):
        return pdray.launch(getattr(model, "folder", model), **{"dtype": "float32", "device": "cpu"} | settings)


def fresh_prompt(length):
    """Tokens that no cache has seen."""
    return [_random.randrange(3, 512) for _ in range(length)]


def seed_prompts(seed):
    _random.seed(seed)


def params(max_new_tokens, **more):
    return pdray.SamplingParams(max_new_tokens=max_new_tokens, ignore_eos=True, **more)


def logprob_error(oracle, prompt, result, start=0, end=None):
    expected = oracle.logprobs(prompt, result.token_ids)
    return np.abs(np.subtract(expected, result.logprobs))[start:end].max()


def assert_matches(oracle, prompt, result):
    assert result.finish_reason.type == "length"
    assert len(result.logprobs) == len(result.token_ids)
    if (error := logprob_error(oracle, prompt, result)) >= TOLERANCE:
        error = error_whichever_way_ties_fell(oracle.model, prompt, result)
    assert error < TOLERANCE, f"off by {error}, for {prompt} and then {result.token_ids} with {result.logprobs}"


def total(engine, counter):
    return sum(node[counter] for node in engine.nodes())


def queued(engine, queue):
    return sum(node["queues"].get(queue, 0) for node in engine.nodes())


def node_named(engine, name):
    return next((node for node in engine.nodes() if node["name"] == name), None)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain"
        time.sleep(0.02)
    return value


def in_background(function, *arguments, **keywords):
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *arguments, **keywords)
    executor.shutdown(wait=False)
    return future


def assert_sound(engine, checkpoint):
    """How every scenario ends: no page or state is held, and a fresh request is exact."""
    wait_until(lambda: not any(total(engine, counter) for counter in ("pages_in_use", "states_in_use", "load")))
    prompt = fresh_prompt(90)
    assert_matches(checkpoint.oracle, prompt, *engine.generate(prompt, params(4)))
