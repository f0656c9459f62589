"""A real model in bfloat16, whose outlier activations magnify careless rounding."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from pdray.protocol.plan import Sampling
from tests.engines import SMOL
from tests.model.driver import DEVICES, generate, load_runner

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "A train leaves at 9:40 and covers 210 km at 84 km/h. When does it arrive? Show each step.",
    "Tell a story about a lighthouse keeper who finds a letter in a bottle, and cannot read its language.",
]


@torch.inference_mode()
def logprobs_by_transformers(model, outputs) -> np.ndarray:
    picked = []
    for output in outputs:
        tokens = torch.tensor([output.prompt + output.token_ids[:-1]])
        logits = model(tokens, logits_to_keep=len(output.token_ids)).logits[0]
        picked.append(logits.float().log_softmax(1)[range(len(logits)), output.token_ids])
    return torch.stack(picked).numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_error_is_at_most_one_and_a_half_times_that_of_transformers(device):
    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    runner = load_runner(folder, device=device, dtype="bfloat16")
    outputs = generate(runner, prompts, new_tokens=40, chunk=32, sampling=Sampling(seed=1))

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = logprobs_by_transformers(model, outputs)
    exact = logprobs_by_transformers(model.float(), outputs)  # the checkpoint itself is in bfloat16
    ours = np.array([output.logprobs for output in outputs])
    assert np.abs(ours - exact).mean() <= 1.5 * np.abs(theirs - exact).mean()
