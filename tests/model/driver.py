"""Drives a runner the way a scheduler does, for tests."""

import random
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import pytest

from pdray.model.backend import Backend
from pdray.model.description import describe
from pdray.model.ranks import RankGroup
from pdray.model.runner import Runner, RunnerConfig
from pdray.protocol.geometry import PoolGeometry, default_logits_dtype, pages_for
from pdray.protocol.layers import Attention, Block, Experts, Mlp
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RowKind, Sampling, SlotSetup, StepPlan
from tests.models import Oracle

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def model_spec(
    head_dim=16,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    intermediate_size=160,
    qkv_bias=False,
    qk_norm=False,
    experts: Experts | None = None,
    **overrides,
) -> ModelSpec:
    """A small spec, for tests that need no checkpoint."""
    attention = Attention(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim, qkv_bias=qkv_bias, qk_norm=qk_norm
    )
    defaults = {
        "architecture": "LlamaForCausalLM",
        "vocab_size": 512,
        "context_length": 2048,
        "eos_token_ids": (2,),
        "checkpoint_dtype": "float32",
        "hidden_size": 64,
        "blocks": (Block(attention, experts or Mlp(size=intermediate_size)),) * num_layers,
        "rms_norm_eps": 1e-6,
        "tied_embeddings": False,
        "rope_frequencies": (1.0,) * (head_dim // 2),
        "rope_amplitude": 1.0,
    }
    return ModelSpec(**(defaults | overrides))


def runner_config(spec: ModelSpec, **overrides) -> RunnerConfig:
    defaults = {
        "device": "cpu",
        "dtype": "float32",
        "max_sequences": 8,
        "max_step_tokens": 512,
        "context_length": spec.context_length,
        "memory_bytes": 8 << 30,
        "kv_tokens": 2048,
        "threads": 1,
        "decodes": True,
    }
    fields = defaults | overrides
    fields.setdefault("logits_dtype", default_logits_dtype(fields["device"], fields["dtype"]))
    return RunnerConfig(spec, **fields)


def load_runner(folder: Path, backend: Backend | None = None, group: RankGroup | None = None, **overrides) -> Runner:
    """A runner whose pages and states are full of NaN, as an earlier request may have left them."""
    runner = Runner(runner_config(describe(str(folder)).spec, **overrides), backend, group)
    runner.weights.load(folder, lambda fraction: None)
    spoil(runner)
    return runner


def spoil(runner: Runner) -> None:
    runner.kv[: runner.geometry.num_pages] = float("nan")
    if (states := runner.cache.states) is not None:
        states[:] = float("nan")


def random_prompts(*lengths: int) -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(3, 500) for _ in range(length)] for length in lengths]


def leading_ones(counts: list[int]) -> int:
    """For tests in which those are the decodes, and any later row of one token is a prefill."""
    return len(list(takewhile(lambda count: count == 1, counts)))


@dataclass
class Output:
    prompt: list[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def plans(prompts, new_tokens: int, chunk: int, geometry: PoolGeometry, sampling: Sampling):
    """Prompts in chunks beside the decodes of those that are done, on scattered pages."""
    free = random.Random(0).sample(range(geometry.num_pages), geometry.num_pages)
    computed = dict.fromkeys(range(len(prompts)), 0)
    while computed:
        plan = StepPlan()
        rows = {slot: prompts[slot][start : start + chunk] or [PENDING_TOKEN] for slot, start in computed.items()}
        kinds = {slot: RowKind.DECODE if own == [PENDING_TOKEN] else RowKind.PREFILL for slot, own in rows.items()}
        for row, slot in enumerate(sorted(rows, key=kinds.get)):
            prompt, start = prompts[slot], computed[slot]
            end = computed[slot] = start + len(rows[slot])
            pages = [free.pop() for _ in range(pages_for(start), pages_for(end))]
            plan.grants.append(PageGrant(slot, pages_for(start), pages))
            plan.slots.append(slot)
            plan.kinds.append(kinds[slot])
            plan.starts.append(start)
            plan.counts.append(end - start)
            plan.token_ids += rows[slot]
            if end == len(prompt):
                plan.setups.append(SlotSetup(slot, sampling, 0, end, prompt if sampling.has_penalties else []))
            if end >= len(prompt):
                plan.sampled_rows.append(row)
            if end == len(prompt) + new_tokens - 1:
                del computed[slot]
        if geometry.num_states:
            plan.states = [geometry.num_states - 1 - slot for slot in plan.slots]
        yield plan


def generate(runner: Runner, prompts, new_tokens=6, chunk=512, sampling: Sampling | None = None) -> list[Output]:
    """Launches each step before it collects the previous one."""
    outputs = [Output(prompt) for prompt in prompts]
    steps = list(plans(prompts, new_tokens, chunk, runner.geometry, sampling or Sampling()))
    runner.launch(steps[0])
    for plan, following in zip(steps, [*steps[1:], None], strict=True):
        if following is not None:
            runner.launch(following)
        result = runner.collect()
        for row, token, logprob in zip(plan.sampled_rows, result.token_ids, result.logprobs, strict=True):
            outputs[plan.slots[row]].token_ids.append(token)
            outputs[plan.slots[row]].logprobs.append(logprob)
    return outputs


def assert_matches_transformers(outputs: list[Output], folder: Path, tolerance: float = 2e-3) -> None:
    oracle = Oracle(folder)
    for output in outputs:
        assert output.logprobs == pytest.approx(oracle.logprobs(output.prompt, output.token_ids), abs=tolerance)
