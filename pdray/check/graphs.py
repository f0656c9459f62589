"""Compares steps that are replayed from graphs with the same steps run eagerly."""

import random
from pathlib import Path

from pdray.check.findings import Finding, failed, passed, skipped
from pdray.model.backend import Backend
from pdray.model.config import RunnerConfig
from pdray.model.runner import Runner
from pdray.protocol.plan import PageGrant, RowKind, Sampling, SlotSetup, StepPlan

_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
_PROMPT_LENGTHS = (3, 14, 30)
_NUM_STEPS = 8
_PAGES_A_ROW = 3
_LEAST_AGREEMENT = 0.75  # rounding may tip a near tie


def compare_graphs(folder: Path, config: RunnerConfig, backend: Backend) -> Finding:
    if backend.capture is None:
        return skipped("only a GPU replays steps from graphs")
    replayed, eager = (_picks(folder, config, each) for each in (backend, Backend(backend.kernels, None)))
    errors = [abs(own[1] - other[1]) for own, other in zip(replayed, eager, strict=True) if own[0] == other[0]]
    why = f"{len(errors)} of {len(eager)} tokens agree, and their logprobs differ by {max(errors, default=0):.2g}"
    is_close = all(error <= _TOLERANCES[config.dtype] for error in errors)
    return passed(why) if is_close and len(errors) >= _LEAST_AGREEMENT * len(eager) else failed(why)


def _picks(folder: Path, config: RunnerConfig, backend: Backend) -> list[tuple[int, float]]:
    """The tokens that are fed in are fixed, so one pick that differs changes no other."""
    runner, rng = Runner(config, backend), random.Random(0)
    runner.weights.load(folder, lambda fraction: None)
    slots, picks = list(range(len(_PROMPT_LENGTHS))), list[tuple[int, float]]()
    for step in range(_NUM_STEPS):
        counts = [1 if step else length for length in _PROMPT_LENGTHS]
        starts = [length + step - 1 if step else 0 for length in _PROMPT_LENGTHS]
        token_ids = rng.choices(range(config.spec.vocab_size), k=sum(counts))
        plan = StepPlan(slots=slots, starts=starts, counts=counts, token_ids=token_ids, sampled_rows=slots)
        plan.kinds = [RowKind.DECODE if step else RowKind.PREFILL] * len(slots)
        plan.states = slots if runner.geometry.num_states else []
        if not step:
            samplings = Sampling(temperature=0), Sampling(seed=1), Sampling(seed=2, top_k=40)
            plan.setups = [SlotSetup(slot, samplings[slot], 0, counts[slot], []) for slot in slots]
            plan.grants = [PageGrant(slot, 0, [slot + len(slots) * n for n in range(_PAGES_A_ROW)]) for slot in slots]
        runner.launch(plan)
        result = runner.collect()
        picks += zip(result.token_ids, result.logprobs, strict=True)
    return picks
