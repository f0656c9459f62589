"""What `deterministic=True` costs on this machine's cores, in `pdray bench`'s workloads `batch` and `groups`."""

import statistics
import tempfile
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM

import pdray
from benchmarks.cpu import DTYPE, QWEN3_5_SMALL
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload
from pdray.bench.workloads import WORKLOADS, fresh_prompt
from pdray.model.description import describe
from pdray.model.runner import Runner, RunnerConfig
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RowKind, Sampling, SlotSetup, StepPlan

NAMES = "batch", "groups"
MOST_ADDED = 0.2
CHUNK_TOKENS = 2048


def engine() -> Figures:
    """SmolLM2-135M through the Python client, in output tokens a second. The settings take turns, for three rounds."""

    def rates(deterministic: bool) -> dict[str, float]:
        with pdray.launch(SMOL, prefill=0, device="cpu", deterministic=deterministic) as launched:
            run_workload(launched, "batch", warm_ups=0, repeats=1, prompt_tokens=16, new_tokens=2)
            return {name: run_workload(launched, name, warm_ups=0, repeats=1).tokens_per_second for name in NAMES}

    rounds = [(rates(False), rates(True)) for _ in range(3)]
    return {
        name: {
            "off": statistics.median(off[name] for off, _ in rounds),
            "on": statistics.median(on[name] for _, on in rounds),
            "time_added": at_most(MOST_ADDED, statistics.median(off[name] / on[name] - 1 for off, on in rounds)),
        }
        for name in NAMES
    }


def steps() -> Figures:
    """SmolLM2-135M's steps alone, in processor seconds on one thread, which other programs disturb less."""
    return {name: own | {"time_added": at_most(MOST_ADDED, own["time_added"])} for name, own in _steps(SMOL, 1).items()}


def hybrid() -> Figures:
    """Likewise for random weights in the shape of Qwen3.5-0.8B, with prompts and outputs an eighth as long."""
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(QWEN3_5_SMALL, dtype=torch.bfloat16).save_pretrained(folder)
        return _steps(folder, 8)


def _steps(name: str, shrink: int) -> Figures:
    """A runner with the setting and one without take each step in turn, so both meet the same load."""
    model, dtype = describe(name), str(DTYPE).removeprefix("torch.")
    sizes = {"max_sequences": 32, "max_step_tokens": CHUNK_TOKENS, "context_length": 1024, "kv_tokens": 12_288}
    fields = sizes | {"memory_bytes": 16 << 30, "threads": 1, "decodes": True, "recurrent_states": 32}
    runners = [
        Runner(RunnerConfig(model.spec, "cpu", dtype, dtype, deterministic=on, **fields)) for on in (False, True)
    ]
    for runner in runners:
        runner.weights.load(model.folder, lambda fraction: None)
        runner.cache.memory.zero_()  # so that no step pays for touching it first
    figures = {}
    for workload in NAMES:
        given, seconds = {"copies": 1} | WORKLOADS[workload].sizes, [0.0, 0.0]
        given |= {size: given[size] // shrink for size in ("prompt_tokens", "new_tokens")}
        for number, plan in enumerate(_plans(has_states=bool(model.spec.num_state_heads), **given)):
            for side in (0, 1) if number % 2 else (1, 0):
                began = time.process_time()
                runners[side].launch(plan)
                runners[side].collect()
                seconds[side] += time.process_time() - began
        figures[workload] = {
            "dtype": dtype,
            "off": seconds[0],
            "on": seconds[1],
            "time_added": seconds[1] / seconds[0] - 1,
        }
    return figures


def _plans(prompts: int, copies: int, prompt_tokens: int, new_tokens: int, has_states: bool) -> Iterator[StepPlan]:
    """Each prompt once, in full chunks, and then the decodes of all samples. A group shares its prompt's pages."""
    slots, shared, own = range(prompts * copies), prompt_tokens // PAGE_TOKENS, pages_for(new_tokens)
    assert prompt_tokens % PAGE_TOKENS == 0
    grants = [PageGrant(slot, 0, [slot // copies * shared + page for page in range(shared)]) for slot in slots]
    grants += [PageGrant(slot, shared, [prompts * shared + slot * own + page for page in range(own)]) for slot in slots]
    yield StepPlan([SlotSetup(slot, Sampling(), slot, prompt_tokens, []) for slot in slots], grants)

    def step(rows: range, kind: RowKind, start: int, count: int, token_ids: list[int]) -> StepPlan:
        plan = StepPlan(slots=list(rows), starts=[start] * len(rows), counts=[count] * len(rows), token_ids=token_ids)
        plan.kinds, plan.states = [kind] * len(rows), list(rows) if has_states else []
        plan.sampled_rows = list(rows) if kind == RowKind.DECODE else []
        return plan

    leaders, at_once = slots[::copies], CHUNK_TOKENS // prompt_tokens
    for first in range(0, prompts, at_once):
        rows = leaders[first : first + at_once]
        yield step(rows, RowKind.PREFILL, 0, prompt_tokens, fresh_prompt(prompt_tokens * len(rows)))
    if has_states:
        yield StepPlan(state_forks=[(slot - slot % copies, slot) for slot in slots if slot % copies])
    for made in range(new_tokens):
        token_ids = [PENDING_TOKEN] * len(slots) if made else fresh_prompt(len(slots))
        yield step(slots, RowKind.DECODE, prompt_tokens + made, 1, token_ids)


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (engine, steps, hybrid)})
