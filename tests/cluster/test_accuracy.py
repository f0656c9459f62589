"""Float32 logprobs against transformers, by every path that KV can take."""

import numpy as np
import pytest
import torch

from tests.engines import (
    SMOL,
    TOLERANCE,
    TRANSPORTS,
    assert_matches,
    fresh_prompt,
    launch,
    logprob_error,
    params,
    total,
    wait_until,
)
from tests.faults import one_corrupt_page
from tests.http import get
from tests.masks import CUTS, assert_masks_match, output_logits
from tests.models import Oracle, save_random_model

FAMILIES = ("llama", "qwen2", "qwen3")  # with nothing but pages, so that any prefix can be a hit
CHUNK = 48
PATHS = {
    "local": {"prefill": 0},
    "direct": {"transport": "direct"},
    "tcp": {"transport": "tcp", "overlap": True},
}
IN_CI = [("llama", "tcp"), ("qwen2", "local"), ("qwen3", "direct"), (SMOL, "tcp")]  # each model and each path
CASES = [
    pytest.param((model, path, "cpu"), marks=() if (model, path) in IN_CI else pytest.mark.long)
    for model in (*FAMILIES, SMOL)
    for path in PATHS
]
CASES += [pytest.param((model, path, "cuda"), marks=pytest.mark.gpu) for model in FAMILIES for path in PATHS]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(case))
def served(request, shared_ray, tmp_path_factory):
    model, path, device = request.param
    if model != SMOL:
        model = save_random_model(tmp_path_factory.mktemp(model), model)
    settings = {"chunk_tokens": CHUNK, "kv_tokens": 192, "min_handoff_tokens": 8, "device": device}
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda":
            patch.setitem(TRANSPORTS, "tcp", {"UCX_TLS": "tcp,cuda_copy"})
        with launch(model, **settings, **PATHS[path]) as engine:
            yield engine, Oracle(model), path != "local"


@pytest.mark.long
def test_logits_dtype_reaches_the_head(shared_ray, tmp_path):
    folder = save_random_model(tmp_path)
    with launch(folder, prefill=0, logits_dtype="bfloat16", port=0) as engine:
        (result,) = engine.generate([7, 8, 9], params(1), top_logprobs_num=20)
        assert get(engine, "/server_info").json()["logits_dtype"] == "bfloat16"
    logits = Oracle(folder).model(torch.tensor([[7, 8, 9]])).logits[0, -1].detach()
    logprobs, token_ids = map(list, zip(*result.output_scores[0].top, strict=True))
    assert logprobs == pytest.approx(logits.bfloat16().float().log_softmax(0)[token_ids].tolist(), abs=1e-4)
    assert logprobs != pytest.approx(logits.log_softmax(0)[token_ids].tolist(), abs=1e-3)


def test_prompts_around_page_and_chunk_boundaries(served):
    engine, oracle, hands_off = served
    # A handoff moves all but the last token, so its boundaries lie one further on.
    prompts = [fresh_prompt(edge + step) for edge in (16, CHUNK, 2 * CHUNK) for step in (-1, 0, 1, 2)]
    prompts.append(fresh_prompt(1))
    before = total(engine, "kv_bytes_received")

    for prompt, result in zip(prompts, engine.generate(prompts, params(3)), strict=True):
        assert_matches(oracle, prompt, result)
    assert (total(engine, "kv_bytes_received") > before) == hands_off
    assert total(engine, "failed_handoffs") == 0


def test_cache_hit_on_a_prompt_and_its_output(served):
    engine, oracle, _ = served
    first = fresh_prompt(60)
    second = first + engine.generate(first, params(6))[0].token_ids + fresh_prompt(30)

    (result,) = engine.generate(second, params(4))

    assert result.cached_tokens == 64
    assert_matches(oracle, second, result)


def test_prompt_top_and_chosen_logprobs_over_a_cached_prefix(served):
    engine, oracle, _ = served
    prompt, chosen = fresh_prompt(110), [7, 300]
    engine.generate(prompt, params(1))

    for start, temperature in (0, 0), (37, 0.5), (109, 1):
        asks = {"logprob_start_len": start, "top_logprobs_num": 3, "token_ids_logprob": chosen}
        (result,) = engine.generate(prompt, params(3, temperature=temperature), **asks)

        tokens = prompt + result.token_ids
        logits = oracle.model(torch.tensor([tokens[:-1]])).logits[0].detach()
        logits[len(prompt) - 1 :] /= temperature or 1
        scores, first = result.prompt_scores + result.output_scores, max(start, 1)
        if start == 0:
            assert scores.pop(0) == (prompt[0], None, [], [])
        assert result.cached_tokens == (first - 1) // 16 * 16
        rows = logits[first - 1 :].log_softmax(1).numpy()
        for token, score, expected in zip(tokens[first:], scores, rows, strict=True):
            pairs = [(score.logprob, score.token_id), *score.chosen, *score.top]
            assert [token_id for _, token_id in pairs[:3]] == [token, *chosen]
            assert [logprob for logprob, _ in pairs] == pytest.approx([expected[i] for _, i in pairs], abs=TOLERANCE)
            assert [logprob for logprob, _ in score.top] == pytest.approx(np.sort(expected)[:-4:-1], abs=TOLERANCE)


def test_sampling_masks_through_preemption(served):
    engine, oracle, _ = served
    prompts, all_params = [fresh_prompt(31) for _ in CUTS], [params(20, sampling_seed=1, **cut) for cut in CUTS]

    results = engine.generate(prompts, all_params, return_sampling_mask=True)

    assert any(result.num_retractions for result in results)
    for prompt, cut, result in zip(prompts, CUTS, results, strict=True):
        logits = output_logits(oracle, prompt, result.token_ids)
        assert_masks_match(logits, cut, result.token_ids, result.sampling_mask, result.logprobs)


def test_preemption_when_pages_run_out(served):
    engine, oracle, _ = served
    prompts = [fresh_prompt(31) for _ in range(4)]

    results = engine.generate(prompts, params(24))

    assert any(result.num_retractions for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        assert_matches(oracle, prompt, result)
    wait_until(lambda: total(engine, "pages_in_use") == 0)


def test_one_corrupt_page_would_be_noticed(served):
    engine, oracle, hands_off = served
    if not hands_off:
        pytest.skip("nothing is transferred")
    prompt = fresh_prompt(2 * CHUNK)

    with one_corrupt_page(engine, "prefill-0"):
        (result,) = engine.generate(prompt, params(3))

    assert logprob_error(oracle, prompt, result) > TOLERANCE


@pytest.mark.long
def test_a_prompt_of_32000_tokens_crosses_a_handoff(shared_ray, tmp_path):
    model, prompt = save_random_model(tmp_path, max_position_embeddings=32768), fresh_prompt(32000)
    with launch(model, kv_tokens=32768) as engine:
        (result,) = engine.generate(prompt, params(3))
        assert total(engine, "kv_bytes_received") == 32000 * 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, size, bytes
    assert_matches(Oracle(model), prompt, result)
