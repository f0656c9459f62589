"""Teaches SmolLM2-135M to look a price up with a tool, by GRPO on the trajectories of an ordinary agent.

    pip install openai
    python examples/agent_grpo.py

The agent knows only OpenAI's API. Each of its runs gets an episode's URL, from which the trainer has the exact tokens.
"""

import argparse
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, pstdev

import openai
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import pdray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("smollm2_tools.jinja")
GROUP_SIZE = 8
LEARNING_RATE = 1e-5
ITEMS = ["apple", "bread", "chair", "coat", "coffee", "desk", "hat", "lamp", "milk", "pen", "rice", "rope", "soap"]

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_price", "parameters": PARAMETERS}}]
SHOWN_CALL = {"id": "0", "type": "function", "function": {"name": "get_price", "arguments": '{"item": "tea"}'}}
SHOWN = [
    {"role": "user", "content": "What is the price of tea?"},
    {"role": "assistant", "tool_calls": [SHOWN_CALL]},
    {"role": "tool", "tool_call_id": "0", "content": "31"},
    {"role": "assistant", "content": "It costs 31."},
]


def agent(client: openai.OpenAI, item: str, prices: dict[str, int], seed: int) -> str:
    messages = [*SHOWN, {"role": "user", "content": f"What is the price of {item}?"}]
    for _ in range(2):
        reply = client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS, max_tokens=40, seed=seed)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            price = prices.get(str(json.loads(call.function.arguments).get("item")), "unknown item")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(price)})
    return message.content or ""


def rollout(engine: pdray.Engine, item: str, seed: int) -> tuple[pdray.Trajectory, float]:
    rng = random.Random(seed)
    prices = {name: rng.randrange(100, 1000) for name in ITEMS}
    episode = engine.create_episode()
    with openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        answer = agent(client, item, prices, seed)
    trajectory = engine.get_trajectory(episode)
    engine.delete_episode(episode)
    return trajectory, float(re.findall(r"\d+", answer) == [str(prices[item])])


def sampled_logprobs(model: PreTrainedModel, segment: pdray.Segment) -> tuple[torch.Tensor, torch.Tensor]:
    """The trainer's and the engine's, of the tokens that the mask picks."""
    tokens, positions = torch.tensor(segment.token_ids), torch.tensor(segment.mask).nonzero().flatten()
    logits = model(tokens[None], logits_to_keep=positions - 1).logits[0]
    return logits.log_softmax(-1).gather(1, tokens[positions, None]).flatten(), torch.tensor(segment.logprobs)[
        positions
    ]


def train(engine: pdray.Engine, steps: int, prompts: int, rng: random.Random) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    for step in range(1, steps + 1):
        items = [item for item in rng.sample(ITEMS, prompts) for _ in range(GROUP_SIZE)]
        seeds = [rng.getrandbits(32) for _ in items]
        with ThreadPoolExecutor(len(items)) as agents:
            trajectories, rewards = zip(*agents.map(rollout, [engine] * len(items), items, seeds), strict=True)

        gap = 0.0
        for index, trajectory in enumerate(trajectories):
            group = rewards[index - index % GROUP_SIZE :][:GROUP_SIZE]
            advantage = (rewards[index] - fmean(group)) / (pstdev(group) + 1e-6)
            for segment in trajectory.segments:
                ours, engines = sampled_logprobs(model, segment)
                (-advantage * (ours - engines).exp().mean() / len(items)).backward()
                gap = max(gap, (ours.detach() - engines).abs().max().item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(model.named_parameters(), weight_version=step)

        segments = [segment for trajectory in trajectories for segment in trajectory.segments]
        version = segments[0].weight_versions[0].version
        print(
            f"step {step:2}  sampled from weights {version:7}  reward {fmean(rewards):.3f}  "
            f"{sum(len(each.turns) for each in segments)} turns in {len(segments)} segments  logprob gap max {gap:.1e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=6, help="weight updates")
    parser.add_argument("--prompts", type=int, default=2, help=f"questions a step, each asked {GROUP_SIZE} times")
    parser.add_argument("--seed", type=int, default=0, help="seeds the questions and the sampling")
    args = parser.parse_args()
    with pdray.launch(MODEL, chat_template=TEMPLATE, port=0, dtype="float32", kv_tokens=8192) as engine:
        train(engine, args.steps, args.prompts, random.Random(args.seed))


if __name__ == "__main__":
    main()
