"""A real model, whose outlier activations magnify careless rounding."""

import numpy as np
import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdray.model.description import describe
from pdray.protocol.plan import LogprobSpec, PageGrant, Sampling, ScoreRun, StepPlan
from pdray.protocol.scores import own_logprob
from tests.engines import SMOL, TOLERANCE
from tests.model.driver import DEVICES, generate, load_runner
from tests.models import Oracle

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train leaves at 9:40 and covers 210 km at 84 km/h. When does it arrive? Show each step.",
    "Tell a story about a lighthouse keeper who finds a letter in a bottle, and cannot read its language.",
]


@pytest.fixture(scope="module")
def folder():
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(SMOL, "model.safetensors"):
        pytest.skip(f"HF_HUB_OFFLINE is set, and {SMOL} is not in the cache")
    return describe(SMOL).folder


def test_float32_holds_at_a_position_that_half_becomes_an_attention_sink(folder):
    """There rounding is magnified a hundredfold, and products that add up a row in one chain are off by 3e-3."""
    prompt, runner = [447, 451], load_runner(folder)
    (expected,) = Oracle(folder).logprobs(prompt, [7])
    for count in 2, 48:  # few tokens and many take different kernels
        plan = StepPlan(slots=[0], starts=[0], counts=[count], token_ids=prompt * (count // 2))
        plan.grants, plan.score_runs = [PageGrant(0, 0, [0, 1, 2])], [ScoreRun(1, [7], LogprobSpec())]
        runner.launch(plan)
        assert own_logprob(runner.collect().prompt_scores[0][0]) == pytest.approx(expected, abs=TOLERANCE)


@torch.inference_mode()
def logprobs_by_transformers(model, outputs) -> np.ndarray:
    picked = []
    for output in outputs:
        tokens = torch.tensor([output.prompt + output.token_ids[:-1]])
        logits = model(tokens, logits_to_keep=len(output.token_ids)).logits[0]
        picked.append(logits.float().log_softmax(1)[range(len(logits)), output.token_ids])
    return torch.stack(picked).numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_error_is_at_most_one_and_a_half_times_that_of_transformers(folder, device):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    runner = load_runner(folder, device=device, dtype="bfloat16")
    outputs = generate(runner, prompts, new_tokens=40, chunk=32, sampling=Sampling(seed=1))

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = logprobs_by_transformers(model, outputs)
    exact = logprobs_by_transformers(model.float(), outputs)  # the checkpoint itself is in bfloat16
    ours = np.array([output.logprobs for output in outputs])
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(theirs - exact).mean()
