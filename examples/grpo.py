"""Teaches SmolLM2-135M to pick the largest of four numbers, by GRPO on rollouts from pdray.

    pip install matplotlib
    python examples/grpo.py --plot reward.png

The model starts out little better than a guess among the four, which scores 0.25.
With --colocated, the engine and the trainer take turns on one device, and each frees its memory for the other.
"""

import argparse
import os
import random
import re
import time
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import pdray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhich is the largest: {}?<|im_end|>\n<|im_start|>assistant\nThe largest is"
ANSWER_TOKENS = 4  # a space, two digits, and one more to show that the number has ended
GROUP_SIZE = 8
LEARNING_RATE = 2e-5

Problem = list[int]


def make_problems(count: int, rng: random.Random) -> list[Problem]:
    """No two hold the same numbers, even in another order, so any slice is held out from the rest."""
    problems: dict[frozenset[int], Problem] = {}
    while len(problems) < count:
        numbers = rng.sample(range(10, 100), 4)
        problems[frozenset(numbers)] = numbers
    return list(problems.values())


def prompt_for(problem: Problem) -> str:
    return PROMPT.format(", ".join(map(str, problem)))


def reward(problem: Problem, answer: str) -> float:
    return float(re.findall(r"\d+", answer)[:1] == [str(max(problem))])


def evaluate(engine: pdray.Engine, problems: list[Problem]) -> float:
    greedy = pdray.SamplingParams(temperature=0, max_new_tokens=ANSWER_TOKENS)
    results = engine.generate([prompt_for(problem) for problem in problems], greedy)
    score = fmean(reward(problems[result.prompt_index], result.text) for result in results)
    print(f"held-out reward {score:.3f} on {len(problems)} prompts, weights {results[0].weight_version}", flush=True)
    return score


def answer_logprobs(model: PreTrainedModel, prompts: Tensor, answers: Tensor) -> Tensor:
    """The trainer's logprob of each answer token. A group shares one pass over its prompt, gradients included."""
    cache = DynamicCache()  # passed by position, as its keyword differs between versions of transformers
    model(prompts[:, :-1], None, None, cache, logits_to_keep=1)
    cache.batch_repeat_interleave(GROUP_SIZE)
    inputs = torch.cat([prompts[:, -1:].repeat_interleave(GROUP_SIZE, 0), answers[:, :-1]], 1)
    logits = model(inputs, None, None, cache).logits
    return logits.log_softmax(-1).gather(-1, answers[..., None]).squeeze(-1)


def grpo_loss(logprobs: Tensor, rollout_logprobs: Tensor, rewards: Tensor) -> Tensor:
    """Favours the answers that beat their group. A batch is used once, so the ratio stays near 1 without a clip."""
    groups = rewards.view(-1, GROUP_SIZE)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    ratios = (logprobs - rollout_logprobs).exp()
    return -(ratios * advantages.view(-1, 1)).mean()


def move_trainer(model: PreTrainedModel, optimizer: torch.optim.Optimizer, device: str) -> None:
    model.to(device)
    optimizer.load_state_dict(optimizer.state_dict())  # which puts each parameter's state beside it
    torch.cuda.empty_cache()


def train(
    engine: pdray.Engine, batches: list[list[Problem]], rng: random.Random, colocated: bool = False
) -> list[float]:
    """Takes one step on each batch, and returns each step's mean reward."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    device = engine.status()["device"] if colocated else "cpu"
    history = []
    for step, problems in enumerate(batches, 1):
        started = time.perf_counter()
        # Prompts are all of one length, as are answers with `ignore_eos`, so nothing needs padding or a mask.
        prompts = tokenizer([prompt_for(problem) for problem in problems], return_tensors="pt").input_ids
        params = [
            pdray.SamplingParams(
                n=GROUP_SIZE, max_new_tokens=ANSWER_TOKENS, ignore_eos=True, sampling_seed=rng.getrandbits(32)
            )
            for _ in problems
        ]
        results = engine.generate(prompts, params)
        rewards = torch.tensor([reward(problems[result.prompt_index], result.text) for result in results])
        rollout_logprobs = torch.tensor([result.logprobs for result in results])

        if colocated:
            engine.sleep(level=2)
            move_trainer(model, optimizer, device)

        answers = torch.tensor([result.token_ids for result in results], device=device)
        logprobs = answer_logprobs(model, prompts.to(device), answers).cpu()
        grpo_loss(logprobs, rollout_logprobs, rewards).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        if colocated:
            engine.wake_up(["weights"])
        engine.update_weights(model.named_parameters(), weight_version=step)
        if colocated:
            move_trainer(model, optimizer, "cpu")
            engine.wake_up(["kv_cache"])

        history.append(rewards.mean().item())
        gap = (logprobs.detach() - rollout_logprobs).abs()
        print(
            f"step {step:3}  sampled from weights {results[0].weight_version:7}  reward {history[-1]:.3f}  "
            f"logprob gap mean {gap.mean():.1e} max {gap.max():.1e}  {time.perf_counter() - started:.1f} s",
            flush=True,
        )
    return history


def save_plot(path: Path, history: list[float], before: float, after: float) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(history, label="training prompts, sampled")
    axes.plot([0, len(history)], [before, after], "o", label=f"held-out prompts, greedy: {before:.2f} to {after:.2f}")
    axes.axhline(0.25, color="gray", linestyle=":", label="a guess among the four")
    axes.set(title="SmolLM2-135M picks the largest of four numbers", xlabel="weight updates", ylabel="reward")
    axes.set_ylim(0, 1.03)
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=16, help="weight updates")
    parser.add_argument("--prompts", type=positive, default=12, help=f"prompts a step, each sampled {GROUP_SIZE} times")
    parser.add_argument("--held-out", type=positive, default=200, help="prompts kept for evaluation")
    parser.add_argument("--plot", type=Path, default="grpo-reward.png", help="where to save the reward plot")
    parser.add_argument("--seed", type=int, default=0, help="seeds the problems and the sampling")
    parser.add_argument("--colocated", action="store_true", help="train on the engine's device, while it sleeps")
    args = parser.parse_args()

    rng = random.Random(args.seed)
    problems = make_problems(args.held_out + args.steps * args.prompts, rng)
    held_out, training = problems[: args.held_out], problems[args.held_out :]
    batches = [training[start : start + args.prompts] for start in range(0, len(training), args.prompts)]

    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # the one that torch calls "cuda"
    place = {"gpu_ids": [first_gpu]} if args.colocated and torch.cuda.is_available() else {}
    # By default, prompts as short as these would skip the prefill node.
    with pdray.launch(
        MODEL, prefill=1, decode=1, dtype="float32", kv_tokens=8192, min_handoff_tokens=1, **place
    ) as engine:
        before = evaluate(engine, held_out)
        history = train(engine, batches, rng, args.colocated)
        after = evaluate(engine, held_out)
    save_plot(args.plot, history, before, after)
    print(f"held-out reward changed by {after - before:+.3f}; saved {args.plot}")


if __name__ == "__main__":
    main()
