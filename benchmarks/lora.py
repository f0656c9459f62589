"""`python -m benchmarks.lora`: what an adapter's update costs, and how much of it bfloat16 rounds away."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import pdray
from pdray.model.adapter import Change, merged_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


def rounding(model: Any) -> None:
    """Random adapters on the projections of every fifth layer, each scaled to a share of its matrix's norm."""
    matrices = [each.detach() for name, each in model.model.layers[::5].named_parameters() if "proj" in name]
    print("size of the update | weights unchanged | share of the update that is left | error, relative to the update")
    for size in 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1:
        wanted, got = [], []
        for base in matrices:
            left, right = torch.randn(len(base), RANK), torch.randn(RANK, base.shape[1])
            scale = float(size * base.float().norm() / (left @ right).norm())
            rows = merged_rows(Change(None, (left, right), scale), base, torch.device("cpu"))
            wanted.append((scale * left @ right).flatten())
            got.append((torch.cat([values for _, values in rows]).float() - base.float()).flatten())
        update, left_over = torch.cat(wanted).double(), torch.cat(got).double()
        unchanged, along = (left_over == 0).double().mean(), left_over @ update / (update @ update)
        print(f"{size:.2%} | {unchanged:.0%} | {along:.0%} | {(left_over - update).norm() / update.norm():.0%}")


def update_times(model: Any) -> None:
    with pdray.launch(MODEL, prefill=0, dtype="bfloat16", device="cpu", kv_tokens=2048) as engine:
        print(f"whole model: {_median_seconds(partial(engine.update_weights, model)):.2f} s")
        adapted = get_peft_model(model, LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False))
        print(f"adapter of rank {RANK}: {_median_seconds(partial(engine.update_weights, adapted)):.2f} s")


def _median_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began_at = time.perf_counter()
        call()
        times.append(time.perf_counter() - began_at)
    return statistics.median(times[1:])


if __name__ == "__main__":
    torch.manual_seed(0)
    loaded = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    rounding(loaded)
    update_times(loaded)
