"""A deterministic engine gives the bits of a bare runner that takes each sample alone, whatever befalls it."""

import contextlib
import functools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from pdray.launcher.starting import _warnings
from pdray.protocol.biases import pack_biases
from pdray.protocol.deployment import Survey
from pdray.protocol.plan import Sampling
from pdray.protocol.results import join
from pdray.protocol.settings import Settings
from tests.engines import fresh_prompt, launch, params, total, wait_until
from tests.faults import signal_node, slow_steps, wait_for_successor
from tests.gpu.setup import DEVICE, MARKS
from tests.metrics.prometheus import Scrape
from tests.model.node import Node
from tests.model.schedules import Request, alone
from tests.models import HYBRID, save_random_model

SETTINGS = {"chunk_tokens": 48, "kv_tokens": 640, "host_cache_tokens": 8192, "min_handoff_tokens": 24}
# Under the first, most tokens are 7, so drafts tend to hold. Under the second, 8 is as likely.
BIASES = [{7: 11.0, 8: 8.0}, {7: 11.0, 8: 11.0}]
SAMPLING = {"temperature": 0.9, "top_p": 0.95, "presence_penalty": 0.2}
LONG = pytest.mark.long
CASES = [
    pytest.param((HYBRID, "bfloat16", {"overlap": True}), id="hybrid"),
    pytest.param(("llama", "float32", {"decode": 2}), id="two decode nodes", marks=LONG),
    pytest.param(("qwen3_moe", "bfloat16", {"tp": 2}), id="tp", marks=LONG),
    pytest.param(("qwen3_moe", "float32", {"dp_attention": 3, "prefill": 0}), id="dp_attention", marks=LONG),
    pytest.param((HYBRID, "bfloat16", {"device": DEVICE, "max_running_requests": 16}), id="gpu", marks=MARKS),
]


class Served:
    def __init__(self, engine, reference: Node):
        self.engine, self._reference = engine, reference

    def assert_exact(self, prompts, results, **more):
        """Each has the seed 7."""
        for result in results:
            sampling, length = Sampling(seed=7, **SAMPLING, **more), len(result.token_ids)
            (answer,) = alone(
                self._reference, [Request(prompts[result.prompt_index], sampling, length, result.sample_index)]
            )
            assert (result.finish_reason.type, result.token_ids) == ("length", answer.token_ids)
            assert np.array(result.logprobs).tobytes() == b"".join(answer.logprobs)


def seeded(new_tokens, **more):
    return params(new_tokens, sampling_seed=7, **SAMPLING, **more)


@pytest.fixture(scope="module", params=CASES)
def served(request, shared_ray, tmp_path_factory):
    family, dtype, layout = request.param
    experts = {} if family == "llama" else {"num_experts": 6, "num_experts_per_tok": 3}
    folder = save_random_model(tmp_path_factory.mktemp("model"), family, **experts)
    ranks = layout.get("tp", 1) * layout.get("dp_attention", 1), "dp_attention" in layout
    reference = Node(folder, *ranks, deterministic=True, dtype=dtype, device=layout.get("device", "cpu"))
    with launch(folder, deterministic=True, speculation=True, dtype=dtype, **SETTINGS | layout) as engine:
        yield Served(engine, reference)


def test_groups_through_handoffs_preemptions_and_both_tiers_of_the_cache(served):
    stem = fresh_prompt(150)
    prompts = [stem + fresh_prompt(30), stem[:100] + fresh_prompt(9), *map(fresh_prompt, (1, 17, 130, 400, 380))]
    for _ in range(2):
        results = served.engine.generate(prompts, seeded(12, n=2))
        served.assert_exact(prompts, results)
    assert any(result.cached_tokens > 100 for result in results[::2])
    assert total(served.engine, "failed_handoffs") == 0


def test_drafts_that_hold_and_drafts_that_fail(served):
    """A node drafts when its timings say that it pays. After a slow try it waits 200 steps, so it may take rounds."""
    engine = served.engine
    before = {outcome: total(engine, f"drafts_{outcome}") for outcome in ("accepted", "rejected")}
    for _ in range(20):
        for biases in BIASES:
            prompts = [fresh_prompt(length) for length in (5, 40, 90)]
            results = engine.generate(prompts, seeded(40, n=2, logit_bias=biases))
            results.append(functools.reduce(join, engine.stream(prompts[0], seeded(80, logit_bias=biases))))
            served.assert_exact(prompts, results, logit_bias=pack_biases(biases.items()))
        if not (unseen := [each for each, count in before.items() if total(engine, f"drafts_{each}") == count]):
            break
    assert not unseen
    wait_until(
        lambda: all(
            Scrape(engine.metrics()).total("draft_tokens_total", outcome=outcome) == total(engine, f"drafts_{outcome}")
            for outcome in before
        )
    )


def test_a_next_turn_reads_kv_that_was_decoded(served):
    prompt = fresh_prompt(40)
    (first,) = served.engine.generate(prompt, seeded(50))
    history = prompt + first.token_ids + fresh_prompt(5)
    (second,) = served.engine.generate(history, seeded(8))
    assert second.cached_tokens >= 80
    served.assert_exact([history], [second])


@LONG
def test_a_sample_that_is_retracted_and_loses_its_node(served):
    engine, prompt = served.engine, fresh_prompt(70)
    decoders = [node["name"] for node in engine.nodes() if node["name"].startswith("decode")]
    with contextlib.ExitStack() as stack:
        for name in decoders:
            stack.enter_context(slow_steps(engine, name, 0.05))
        stream = engine.stream(prompt, seeded(100))
        pieces = [next(stream) for _ in range(3)]
        engine.pause_generation("retract")
        engine.flush_cache()
        engine.continue_generation()
        while not pieces[-1].num_retractions:
            pieces.append(next(stream))
        victim = wait_until(lambda: next((n["name"] for n in engine.nodes() if n["queues"].get("running")), None))
        pid = signal_node(engine, victim, signal.SIGKILL)
        result = functools.reduce(join, [*pieces, *stream])
        wait_for_successor(engine, victim, pid)
    served.assert_exact([prompt], [result])


@LONG
def test_a_launch_with_no_compiler_is_refused(checkpoints):
    """In a process of its own, as nodes take their environment from the start of their cluster."""
    command = [sys.executable, "-m", "pdray", "serve", checkpoints[0].folder, "--deterministic", "--port", "0"]
    served = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert served.returncode and "deterministic=True runs a CPU on the C++ kernels" in served.stderr


def test_nodes_on_two_kinds_of_device_get_a_warning():
    old, new = (Survey("host", "0", 8, 1, 1, True, device_kind=kind) for kind in ("A100", "H100"))
    on, off = (Settings(model="org/model", deterministic=each) for each in (True, False))
    assert "the nodes have A100 and H100" in _warnings(on, [new, old])[0]
    assert _warnings(on, [new, new]) == _warnings(off, [new, old]) == ()
