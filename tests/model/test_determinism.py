"""With `deterministic`, no schedule and no draft changes a bit of any answer."""

import itertools

import numpy as np
import pytest

from pdray.protocol.geometry import DTYPE_BYTES
from pdray.protocol.plan import LogprobSpec, Sampling
from tests.fp8 import save_fp8_model
from tests.model.driver import DEVICES
from tests.model.node import Node
from tests.model.schedules import Request, alone, differences, requests, shuffled
from tests.models import FAMILIES, HYBRID, Oracle, save_random_model

LONG = pytest.mark.long
# No size is a whole number of vectors, and torch gives a row of this vocabulary to several threads.
ODD = {"vocab_size": 33_001, "hidden_size": 76, "intermediate_size": 150}
REQUESTS = requests(8, stem=150)


def assert_invariant(folder, seeds=range(2), twin=None, requests=REQUESTS, **settings):
    node = Node(folder, deterministic=True, speculation=True, max_step_tokens=2048, **settings)
    expected = alone(node, requests)
    for seed in seeds:
        assert differences(shuffled(node, requests, seed, None if seed % 2 else expected), expected) == [], seed
    right = Oracle(twin or folder).logprobs(requests[0].prompt, expected[0].token_ids)
    errors = np.abs(np.frombuffer(b"".join(expected[0].logprobs)) - right)
    # In 16 bits, a token now and then goes to another expert.
    assert errors.max() < 2e-3 if settings.get("dtype", "float32") == "float32" else np.median(errors) < 0.3


def _cases():
    in_ci = ("llama", "float32"), (HYBRID, "bfloat16")
    for case in itertools.product(FAMILIES, DTYPE_BYTES):
        yield pytest.param(*case, "cpu", marks=() if case in in_ci else LONG)
    for case in *in_ci, ("qwen3", "bfloat16"):
        yield pytest.param(*case, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("family", "dtype", "device"), list(_cases()))
def test_no_schedule_changes_a_bit(tmp_path, family, dtype, device):
    assert_invariant(save_random_model(tmp_path, family), dtype=dtype, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "logits_dtype"), [("bfloat16", "bfloat16"), pytest.param("float16", "float32", marks=LONG)]
)
def test_nor_with_odd_sizes_and_a_wide_vocabulary(tmp_path, dtype, logits_dtype, device):
    folder = save_random_model(tmp_path, "qwen3_moe", **ODD, head_dim=22, moe_intermediate_size=36)
    settings = {"dtype": dtype, "logits_dtype": logits_dtype, "device": device}
    assert_invariant(folder, requests=requests(8, stem=20), **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), pytest.param(HYBRID, "bfloat16", marks=LONG)])
def test_nor_in_fp8(tmp_path, family, dtype, device):
    model = save_fp8_model(tmp_path / "model", family)
    assert_invariant(model.folder, twin=model.twin, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("num_ranks", "data_parallel"),
    [(4, False), (3, True), pytest.param(2, False, marks=LONG), pytest.param(2, True, marks=LONG)],
)
def test_nor_on_several_ranks(tmp_path, num_ranks, data_parallel):
    folder = save_random_model(tmp_path, "qwen3_moe", vocab_size=501, num_experts=12, num_experts_per_tok=4)
    assert_invariant(
        folder, [0], requests=requests(4, stem=70, new_tokens=5), num_ranks=num_ranks, data_parallel=data_parallel
    )


@LONG
@pytest.mark.parametrize("num_ranks", [2, 4])
def test_nor_where_ranks_cut_the_blocks_of_fp8(tmp_path, num_ranks):
    model = save_fp8_model(tmp_path / "model", "llama")
    assert_invariant(model.folder, twin=model.twin, num_ranks=num_ranks, dtype="bfloat16")


@LONG
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", HYBRID])
def test_nor_in_many_schedules_of_long_prompts(tmp_path, family, device):
    folder, long = save_random_model(tmp_path, family, max_position_embeddings=4096), requests(14, 2100, 20)
    assert_invariant(folder, range(6), requests=long, device=device, kv_tokens=32_768, max_sequences=12)


def test_a_sample_that_is_scored_as_a_prompt_has_the_logprobs_with_which_it_was_drawn(tmp_path):
    node = Node(save_random_model(tmp_path, HYBRID), deterministic=True, dtype="bfloat16")
    request = Request(REQUESTS[0].prompt, Sampling(logprob_spec=LogprobSpec(top=2)), 10)
    (drawn,) = alone(node, [request])
    (scored,) = alone(node, [Request(request.prompt + drawn.token_ids, Sampling(), 1)])
    assert list(scored.prompt_scores.values())[-10:] == drawn.scores


def test_without_the_setting_those_schedules_do(tmp_path):
    node = Node(save_random_model(tmp_path), max_step_tokens=2048)
    found = differences(shuffled(node, REQUESTS, 0), alone(node, REQUESTS))
    assert {"logprobs", "scores", "prompt_scores"} <= {name for _, name in found}
