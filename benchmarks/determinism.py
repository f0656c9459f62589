"""What `deterministic=True` costs on this machine's cores, in `pdray bench`'s workloads `batch` and `groups`."""

import statistics
import tempfile

import psutil
import torch
from transformers import AutoModelForCausalLM

import pdray
from benchmarks.cpu import DTYPE, QWEN3_5_SMALL
from benchmarks.measuring import SMOL, Figures, at_most, main, run_workload
from pdray.bench.workloads import WORKLOADS

NAMES = "batch", "groups"


def smol() -> Figures:
    """SmolLM2-135M."""
    figures = _costs(SMOL, rounds=3, shrink=1)
    return {name: own | {"time_added": at_most(0.2, own["time_added"])} for name, own in figures.items()}


def hybrid() -> Figures:
    """Random weights in the shape of Qwen3.5-0.8B, with prompts and outputs a quarter as long."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(QWEN3_5_SMALL, dtype=DTYPE).save_pretrained(folder)
        return _costs(folder, rounds=1, shrink=4)


def _costs(model: str, rounds: int, shrink: int) -> Figures:
    """The two settings take turns. Each figure is a median over the rounds."""
    pairs = [[_measure(model, deterministic, shrink) for deterministic in (False, True)] for _ in range(rounds)]

    def median(name: str) -> Figures:
        (rates, seconds), (own_rates, own_seconds) = (
            zip(*(pair[on][name] for pair in pairs), strict=True) for on in (0, 1)
        )
        return {
            "tokens_per_second": {"off": statistics.median(rates), "on": statistics.median(own_rates)},
            "time_added": statistics.median(off / on - 1 for off, on in zip(rates, own_rates, strict=True)),
            "node_seconds": {"off": statistics.median(seconds), "on": statistics.median(own_seconds)},
            "node_time_added": statistics.median(on / off - 1 for off, on in zip(seconds, own_seconds, strict=True)),
        }

    return {name: median(name) for name in NAMES}


def _measure(model: str, deterministic: bool, shrink: int) -> dict[str, tuple[float, float]]:
    """Each workload's output tokens a second, and the node's processor time, which other programs disturb less."""
    figures = {}
    with pdray.launch(model, prefill=0, device="cpu", deterministic=deterministic) as engine:
        node = psutil.Process(engine.nodes()[0]["pid"])
        run_workload(engine, "batch", warm_ups=0, repeats=1, prompt_tokens=16, new_tokens=2)
        for name in NAMES:
            sizes = {size: WORKLOADS[name].sizes[size] // shrink for size in ("prompt_tokens", "new_tokens")}
            before = sum(node.cpu_times()[:2])
            summary = run_workload(engine, name, warm_ups=0, repeats=1, **sizes)
            figures[name] = summary.tokens_per_second, sum(node.cpu_times()[:2]) - before
    return figures


if __name__ == "__main__":
    main(__doc__, {run.__name__: run for run in (smol, hybrid)})
