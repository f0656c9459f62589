"""A deterministic engine gives a sample the same bits if it moves between nodes, with every option that has a state."""

import pytest

from tests.engines import fresh_prompt, launch, wait_until
from tests.faults import slow_steps
from tests.metrics.prometheus import Scrape
from tests.models import HYBRID, save_random_model
from tests.trained_tokenizers import save_tokenizer

pytestmark = pytest.mark.long

KINDS = [
    {"ignore_eos": True, "frequency_penalty": 0.4, "repetition_penalty": 1.2},
    {"regex": "([a-f]{3}[0-9]{2} ){600}", "top_p": 0.9},
    {"min_new_tokens": 600, "stop_token_ids": list(range(100, 200)), "top_k": 50},
    {"ignore_eos": True, "temperature": 0, "logit_bias": {7: 1.5}, "presence_penalty": 0.5},
]
OPTIONS = {"logprob_start_len": 0, "top_logprobs_num": 3, "return_routed_experts": True, "return_sampling_mask": True}


def bits_of(result):
    scores = list(result.prompt_scores), list(result.output_scores), result.sampling_mask
    return result.token_ids, result.logprobs, result.text, result.finish_reason, scores, result.route_bytes


@pytest.mark.parametrize(("family", "slots"), [(HYBRID, 16), ("qwen3_moe", 4)])
def test_moves_change_no_bit(shared_ray, tmp_path, family, slots):
    """With 16 slots the samples move while they run, which pays from 512 tokens on, and with 4 while they wait."""
    folder = save_tokenizer(save_random_model(tmp_path, family, eos_token_id=[2, 4]), "byte_level")
    settings = {"prefill": 0, "decode": 2, "max_running_requests": slots, "dtype": "bfloat16", "overlap": True}
    batch = [{"max_new_tokens": 640, "sampling_seed": seed} | KINDS[seed % len(KINDS)] for seed in range(16)]
    with launch(folder, deterministic=True, return_sampling_mask=True, **settings) as engine:
        prompt = fresh_prompt(18)
        fours = [batch[first : first + 4] for first in range(0, 16, 4)]  # too few to be moved
        expected = [result for four in fours for result in engine.generate([prompt] * 4, four, **OPTIONS)]
        with slow_steps(engine, "decode-0", 0.015), slow_steps(engine, "decode-1", 0.015):
            results = engine.generate([prompt] * len(batch), batch, **OPTIONS)
        wait_until(lambda: Scrape(engine.metrics()).total("moves_total") >= 2, timeout=15)
    assert any(len(result.kv_versions) > 1 for result in results) or slots == 4
    for result, unmoved in zip(results, expected, strict=True):
        assert bits_of(result) == bits_of(unmoved)
