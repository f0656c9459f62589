"""Teaches SmolLM2-135M to pick the largest of four numbers, with TRL's GRPO on rollouts from pdray.

    pip install '.[trl]'
    python examples/trl_grpo.py

Only the import of `GRPOTrainer` is pdray's. Flags override the configuration, as in `--max_steps 4 --bf16 true`.
"""

import random
import re
from statistics import fmean

import torch
from datasets import Dataset
from trl import GRPOConfig, TrlParser

from pdray.integrations.trl import GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhich is the largest: {}?<|im_end|>\n<|im_start|>assistant\nThe largest is"
HELD_OUT = 128
CONFIG = {
    "output_dir": "build/trl-grpo",
    "max_steps": 5,
    "learning_rate": 2e-5,
    "per_device_train_batch_size": 48,
    "num_generations": 8,
    "max_completion_length": 4,  # a space, two digits, and one more to show that the number has ended
    "bf16": False,
    "activation_checkpointing": False,
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
}


def make_problems(count: int) -> Dataset:
    """No two hold the same numbers, even in another order, so any slice is held out from the rest."""
    rng = random.Random(0)
    drawn = (rng.sample(range(10, 100), 4) for _ in range(count))
    problems = {frozenset(numbers): numbers for numbers in drawn}.values()
    prompts = [PROMPT.format(", ".join(map(str, numbers))) for numbers in problems]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(max(numbers)) for numbers in problems]})


def is_largest(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(re.findall(r"\d+", text)[:1] == [right]) for text, right in zip(completions, answer, strict=True)]


def evaluate(trainer: GRPOTrainer, problems: Dataset) -> float:
    """Samples each prompt once. `trainer.evaluate` would also compute a loss, which is slow on a CPU."""
    tokenizer, prompts = trainer.processing_class, list(problems["prompt"])
    trainer.vllm_generation.sync_weights()
    completion_ids = trainer.vllm_generation.generate(tokenizer(prompts).input_ids, None, 1)[1]
    return fmean(is_largest(tokenizer.batch_decode(completion_ids), problems["answer"]))


def main() -> None:
    parser = TrlParser(GRPOConfig)
    parser.set_defaults(**CONFIG)
    (config,) = parser.parse_args_into_dataclasses()
    problems = make_problems(1024).train_test_split(test_size=HELD_OUT, shuffle=False)
    trainer = GRPOTrainer(MODEL, is_largest, config, train_dataset=problems["train"])

    before = evaluate(trainer, problems["test"])
    trainer.train()
    after = evaluate(trainer, problems["test"])

    steps = [log for log in trainer.state.log_history if "reward" in log]
    mean = fmean(log["sampling/sampling_logp_difference/mean"] for log in steps)
    largest = max(log["sampling/sampling_logp_difference/max"] for log in steps)
    print(f"logprob gap between trainer and engine: mean {mean:.1e}, max {largest:.1e}")
    print(f"held-out reward {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
