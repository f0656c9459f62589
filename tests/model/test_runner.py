"""The runner against transformers."""

import math
import subprocess
import sys

import pytest
import torch

from pdray.protocol.biases import pack_biases
from pdray.protocol.plan import PageGrant, Sampling, SlotSetup, StepPlan, StepResult
from tests.model.driver import (
    DEVICES,
    Output,
    assert_matches_transformers,
    generate,
    load_runner,
    plans,
    random_prompts,
)
from tests.models import HYBRID, Oracle, save_random_model

ROPE_SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.mark.parametrize("chunk", [512, 32, 7])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", HYBRID])
def test_mixed_batches_match_transformers(tmp_path, device, family, chunk):
    folder = save_random_model(tmp_path, family)
    prompts = random_prompts(1, 15, 16, 17, 33, 70, 100, 200)
    assert_matches_transformers(generate(load_runner(folder, device=device), prompts, 20, chunk), folder)


@pytest.mark.parametrize("rope", ROPE_SCALINGS, ids=lambda rope: rope["rope_type"])
def test_scaled_rope_matches_transformers(tmp_path, device, rope):
    folder = save_random_model(tmp_path, rope_parameters=rope | {"rope_theta": 10000.0})
    assert_matches_transformers(generate(load_runner(folder, device=device), random_prompts(300)), folder)


@pytest.mark.parametrize(
    "overrides",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": False, "mlp_bias": False},
        {"family": "qwen3", "attention_bias": True},
        {"num_attention_heads": 6, "hidden_size": 120, "vocab_size": 501},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
    ],
    ids=str,
)
def test_other_shapes_match_transformers(tmp_path, device, overrides):
    folder = save_random_model(tmp_path, **overrides)
    assert_matches_transformers(generate(load_runner(folder, device=device), random_prompts(5, 40)), folder)


def test_sharded_checkpoint_matches_transformers(tmp_path, device):
    whole, sharded = save_random_model(tmp_path / "whole"), tmp_path / "sharded"
    Oracle(whole).model.save_pretrained(sharded, max_shard_size="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_matches_transformers(generate(load_runner(sharded, device=device), random_prompts(20)), whole)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_half_precision_stays_near_transformers(tmp_path, device, dtype, tolerance):
    folder = save_random_model(tmp_path, "qwen3")
    outputs = generate(load_runner(folder, device=device, dtype=dtype), random_prompts(5, 70), chunk=32)
    assert_matches_transformers(outputs, folder, tolerance)


def test_seeded_tokens_do_not_depend_on_batch_or_chunks(tmp_path, device):
    runner = load_runner(save_random_model(tmp_path), device=device)
    prompts, sampling = random_prompts(50, 3, 90), Sampling(seed=7, top_p=0.9, frequency_penalty=0.5)
    together = generate(runner, prompts, 30, chunk=16, sampling=sampling)[2]
    (alone,) = generate(runner, prompts[2:], 30, sampling=sampling)
    assert alone.token_ids == together.token_ids


def test_stale_page_table_entries_do_not_matter(tmp_path, device):
    folder = save_random_model(tmp_path)
    runner = load_runner(folder, device=device)
    generate(runner, random_prompts(200, 200))
    runner.kv[: runner.geometry.num_pages] = math.nan
    assert_matches_transformers(generate(runner, random_prompts(3, 60), chunk=20), folder)


def test_request_that_overflows_harms_no_other(tmp_path, device):
    folder = save_random_model(tmp_path)
    runner = load_runner(folder, device=device)
    runner.weights.tensors["model.embed_tokens.weight"][511] = math.inf
    healthy, other = random_prompts(20, 25)
    good, bad = generate(runner, [healthy, [511, *other]], sampling=Sampling(temperature=0))
    assert all(math.isnan(logprob) for logprob in bad.logprobs)
    assert_matches_transformers([good], folder)


def test_pages_copied_from_a_prefill_runner_continue_the_prompt(tmp_path, device):
    folder = save_random_model(tmp_path)
    prefill, decode = load_runner(folder, device=device, decodes=False), load_runner(folder, device=device)
    (prompt,) = random_prompts(21)
    prefill.launch(StepPlan([], [PageGrant(0, 0, [4, 2])], [0], [0], [20], prompt[:20]))
    assert prefill.collect() == StepResult([], [])
    assert prefill.kv.is_contiguous()
    assert prefill.kv.nbytes == prefill.geometry.total_pages * prefill.geometry.page_bytes

    decode.kv[[7, 9]] = prefill.kv[[4, 2]]
    setup = SlotSetup(3, Sampling(), 0, 21, [])
    decode.launch(StepPlan([setup], [PageGrant(3, 0, [7, 9])], [3], [20], [1], prompt[20:], [0]))
    result = decode.collect()
    assert_matches_transformers([Output(prompt, result.token_ids, result.logprobs)], folder)


def test_runner_imports_neither_transformers_nor_triton():
    check = "import sys, pdray.model.runner; sys.exit(bool({'transformers', 'triton'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.gpu
def test_launch_never_waits_for_the_gpu(tmp_path):
    runner = load_runner(save_random_model(tmp_path), device="cuda")
    sampling = Sampling(
        top_k=9,
        presence_penalty=1.0,
        logit_bias=pack_biases([(3, 1.0)]),
        min_new_tokens=2,
        stop_token_ids=frozenset([2]),
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for plan in plans(random_prompts(3, 40, 70), 4, 32, runner.geometry, sampling):
            runner.launch(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
