"""A real model, whose outlier activations magnify careless rounding."""

import gc

import numpy as np
import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdray.model.description import describe
from pdray.protocol.geometry import pages_for
from pdray.protocol.plan import LogprobSpec, PageGrant, Sampling, ScoreRun, StepPlan
from pdray.protocol.scores import own_logprob
from tests.engines import SMOL, TOLERANCE
from tests.model.driver import DEVICES, generate, load_runner, random_prompts
from tests.models import Oracle, save_random_model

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


@torch.no_grad()
def logprobs_by_transformers(model, outputs) -> np.ndarray:
    picked = []
    for output in outputs:
        tokens = torch.tensor([output.prompt + output.token_ids[:-1]])
        logits = model(tokens, logits_to_keep=len(output.token_ids)).logits[0]
        picked.append(logits.float().log_softmax(1)[range(len(logits)), output.token_ids])
    return torch.stack(picked).numpy()


class WideProducts(TorchFunctionMode):
    """Adds up in float32 and rounds once, as a product in bfloat16 does, but is fast on CPUs that lack the type."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear or kwargs:
            return function(*args, **kwargs or {})
        return function(*(each if each is None else each.float() for each in args)).to(args[0].dtype)


def computing_in_float32(model):
    """Widens one module's weights at a time, which halves the memory. The checkpoints themselves are in bfloat16."""
    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(lambda module, _, __: module.bfloat16() and None)
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_error_is_at_most_one_and_a_half_times_that_of_transformers(folder, device):
    assert_within_the_bfloat16_bound(folder, device)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_so_is_that_of_smollm3():
    assert_within_the_bfloat16_bound(describe("HuggingFaceTB/SmolLM3-3B").folder, "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_so_is_that_of_the_delta_rule_with_heads_of_their_real_size(tmp_path, device):
    """A run of one token makes a chunk's keys all alike, which is the hardest case for the chunked form."""
    sizes = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    save_random_model(tmp_path / "wide", "qwen3_5_text", **sizes)
    Oracle(tmp_path / "wide").model.bfloat16().save_pretrained(tmp_path / "rounded")
    prompts = [*random_prompts(5, 90, 1000), [7] * 900]
    assert_within_the_bfloat16_bound(tmp_path / "rounded", device, prompts, chunk=400)


def logprobs_by_pdray(runner, outputs) -> np.ndarray:
    scores = []
    for output in outputs:
        tokens = output.prompt + output.token_ids[:-1]
        plan = StepPlan(slots=[0], starts=[0], counts=[len(tokens)], token_ids=tokens)
        plan.grants = [PageGrant(0, 0, list(range(pages_for(len(tokens)))))]
        plan.score_runs = [ScoreRun(len(output.prompt) - 1, output.token_ids, LogprobSpec())]
        runner.launch(plan)
        scores.append(list(map(own_logprob, runner.collect().prompt_scores[0])))
    return np.array(scores)


@torch.no_grad()
def logprobs_by_each_head(model, outputs) -> tuple[np.ndarray, np.ndarray]:
    """With the head's product in bfloat16, and in float32 outside any autocast, from one pass through the layers."""
    rounded, unrounded, head = [], [], model.lm_head.weight.float()
    for output in outputs:
        tokens = torch.tensor([output.prompt + output.token_ids[:-1]])
        hidden = model.model(tokens).last_hidden_state[0, len(output.prompt) - 1 :]
        with torch.autocast("cpu", enabled=False):
            # Adding up in float32 and rounding once is what a product in bfloat16 does, but is fast on any CPU.
            both = (hidden.bfloat16().float() @ head.T).bfloat16().float(), hidden.float() @ head.T
        for picked, logits in zip((rounded, unrounded), both, strict=True):
            picked.append(logits.log_softmax(1)[range(len(logits)), output.token_ids])
    return torch.stack(rounded).numpy(), torch.stack(unrounded).numpy()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_float32_logits_are_closer_to_each_kind_of_trainer(folder):
    outputs = generate(load_runner(folder), chats_for(folder), new_tokens=160, sampling=Sampling(seed=1))
    ours = [
        logprobs_by_pdray(load_runner(folder, dtype="bfloat16", logits_dtype=dtype), outputs)
        for dtype in ("bfloat16", "float32")
    ]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = {"float32": logprobs_by_transformers(model, outputs)}
    with torch.autocast("cpu", torch.bfloat16):
        theirs["autocast"], theirs["autocast, float32 head"] = logprobs_by_each_head(model, outputs)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs["bfloat16"], theirs["bfloat16, float32 head"] = logprobs_by_each_head(model, outputs)

    gains = {}
    for trainer, logprobs in theirs.items():
        rounded, unrounded = (np.abs(each - logprobs).ravel() for each in ours)
        gain = gains[trainer] = rounded - unrounded
        print(
            f"{trainer}: mean gap {rounded.mean():.4f} with logits in bfloat16, {unrounded.mean():.4f} in float32; "
            f"their difference has a standard error of {gain.std() / len(gain) ** 0.5:.4f}"
        )
    assert all(gain.mean() > 0 for gain in gains.values())


def chats_for(folder) -> list[list[int]]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def assert_within_the_bfloat16_bound(folder, device, prompts=None, chunk=32):
    room = {"memory_bytes": 16 << 30, "kv_tokens": 4096, "max_step_tokens": 1024}
    runner = load_runner(folder, device=device, dtype="bfloat16", **room)
    outputs = generate(runner, prompts or chats_for(folder), new_tokens=40, chunk=chunk, sampling=Sampling(seed=1))
    del runner
    gc.collect()

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with WideProducts():
        theirs = logprobs_by_transformers(model, outputs)
    exact = logprobs_by_transformers(computing_in_float32(model), outputs)
    ours = np.array([output.logprobs for output in outputs])
    our_error, their_error = (np.abs(each - exact).mean() for each in (ours, theirs))
    print(f"mean error of a logprob: {our_error:.4f} in pdray, {their_error:.4f} in transformers")
    assert our_error <= 1.5 * their_error
