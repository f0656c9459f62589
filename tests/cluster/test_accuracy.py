"""Float32 logprobs against transformers, by every path that KV can take."""

import pytest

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
from tests.models import FAMILIES, Oracle, save_random_model

CHUNK = 48
PATHS = {
    "local": {"prefill": 0},
    "direct": {"transport": "direct"},
    "tcp": {"transport": "tcp", "overlap": True},
}
CASES = [(model, path, "cpu") for model in (*FAMILIES, SMOL) for path in PATHS]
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
