"""Small models, mostly SmolLM2-135M, on this machine's cores, through the Python client, beside the targets."""

import statistics
import subprocess
import sys
import tempfile
import time
from unittest import mock

import psutil
import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import pdray
from benchmarks.measuring import (
    SMOL,
    Figures,
    at_least,
    at_most,
    handoff,
    main,
    median_ms,
    prompts,
    record_steps,
    run_workload,
    sampled,
    seconds,
    sleep_stages,
    staged_update_gap,
)
from pdray.model.hardware import has_native_bfloat16
from pdray.transfer.agent import Agent

DTYPE = torch.bfloat16 if has_native_bfloat16() else torch.float32
QWEN3_5_SMALL = Qwen3_5TextConfig(
    num_hidden_layers=24,
    hidden_size=1024,
    intermediate_size=3584,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)


def throughput() -> Figures:
    """Output tokens a second beside transformers. `benchmarks.peer` has the ratios to vLLM."""
    return _beside_transformers(SMOL, least_ratio=1.5, repeats=3)


def hybrid() -> Figures:
    """Likewise for random weights in the shape of Qwen3.5-0.8B."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(QWEN3_5_SMALL, dtype=DTYPE).save_pretrained(folder)
        return _beside_transformers(folder, least_ratio=2, repeats=1)  # transformers takes minutes over the batch


def _beside_transformers(model: str, least_ratio: float, repeats: int) -> Figures:
    peer, figures = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE), {"dtype": str(DTYPE)}

    def peers_rate(sizes: dict[str, int]) -> float:
        ids, count = torch.tensor(prompts(sizes.get("prompts", 1), sizes["prompt_tokens"])), sizes["new_tokens"]
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": count, "max_new_tokens": count}
        return len(ids) * count / seconds(lambda: peer.generate(ids, attention_mask=ids > 0, **options))

    with pdray.launch(model, prefill=0, device="cpu") as engine:
        for name in "single", "batch":
            ours = run_workload(engine, name, repeats=repeats)
            peers_rate(ours.sizes | {"prompt_tokens": 16, "new_tokens": 2})  # a warm-up
            theirs = statistics.median(peers_rate(ours.sizes) for _ in range(repeats))
            ratio = at_least(least_ratio, ours.tokens_per_second / theirs)
            figures[name] = {"pdray": ours.tokens_per_second, "transformers": theirs, "ratio": ratio}
    return figures


def disaggregation() -> Figures:
    """Token gaps of 8 streams while 2,000-token prompts keep arriving, a core to each of two nodes."""
    figures = {}
    for name, (prefill, decode) in {"prefill_and_decode": (1, 1), "two_undivided": (0, 2)}.items():
        # Chunks smaller than the default, which would flatter the prefill node.
        with pdray.launch(SMOL, prefill=prefill, decode=decode, device="cpu", chunk_tokens=512) as engine:
            engine.generate(prompts(2, 600), sampled(4))  # a shorter warm-up than the workload's own
            gap = run_workload(engine, "long-prompts", warm_ups=0).latency_ms["token_gap"]
            figures[name] = {"median_gap_ms": gap.p50, "p99_gap_ms": gap.p99}
    ratio = figures["two_undivided"]["p99_gap_ms"] / figures["prefill_and_decode"]["p99_gap_ms"]
    return figures | {"p99_times_lower": at_least(3, ratio)}


def handoff_time() -> Figures:
    with pdray.launch(SMOL, device="cpu") as engine:
        figures = handoff(engine, 2000)
    return figures | {"share_of_prefill": at_most(0.03, figures["share_of_prefill"])}


def pause() -> Figures:
    """With 64 requests decoding. What counts is the time beyond the step that was running."""
    with pdray.launch(SMOL, device="cpu") as engine:
        steps, runs = record_steps(engine, "decode-0"), []
        for _ in range(6):
            stream = engine.stream(prompts(64, 16), sampled(1000))
            for _ in range(64 * 8):
                next(stream)
            called = time.monotonic()
            engine.pause_generation("retract")
            returned, (*_, (start, end)) = time.monotonic(), steps()
            runs.append((returned - called, end - start, returned - max(called, end)))
            stream.close()
            engine.continue_generation()
    figures = median_ms(runs, "pause_ms", "step_ms", "after_the_step_ms")
    return figures | {"after_the_step_ms": at_most(20, figures["after_the_step_ms"])}


def update() -> Figures:
    """From a trainer's tensors, in the serving type, to every node committed. The token gaps are those on two nodes."""
    weights = dict(AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE).named_parameters())
    source = torch.cat([tensor.detach().flatten() for tensor in weights.values()])
    target, figures = source.clone(), {"weights_mb": source.nbytes / 1e6}

    def measure(engine: pdray.Engine, num_nodes: int) -> Figures:
        stages = (lambda: target.copy_(source)), (lambda: engine.update_weights(weights))
        times = median_ms([tuple(map(seconds, stages)) for _ in range(8)], "one_copy_ms", "update_ms")
        with mock.patch.object(Agent, "write", autospec=True, side_effect=Agent.write) as write:
            engine.update_weights(weights)
        return times | {
            "copies_per_node": at_most(4, times["update_ms"] / times["one_copy_ms"] / num_nodes),
            "trainer_sent_mb": sum(int(call.args[3][:, 2].sum()) for call in write.call_args_list) / 1e6,
        }

    for name, (prefill, decode) in {"1_node": (0, 1), "2_nodes": (1, 1), "4_nodes": (1, 3)}.items():
        with pdray.launch(SMOL, prefill=prefill, decode=decode, device="cpu", kv_tokens=8192) as engine:
            figures[name] = measure(engine, prefill + decode)
            if name == "2_nodes":
                gaps = staged_update_gap(engine, weights)
    longest = max(gaps["longest_gap_while_staging_ms"], gaps["longest_gap_at_commit_ms"])
    allowed = 2 * gaps["usual_gap_ms"] + figures["2_nodes"]["one_copy_ms"] + 50
    return figures | gaps | {"longest_gap_ms": at_most(allowed, longest)}


def sleep() -> Figures:
    """Each stage of a colocated step at each level, and a handoff before the first sleep and after the last wake."""
    weights, figures = dict(AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE).named_parameters()), {}
    with pdray.launch(SMOL, device="cpu") as engine:
        figures["handoff_before_ms"] = handoff(engine, 512)["handoff_ms"]
        for level in 1, 2:
            stages = sleep_stages(engine, weights, level, 128)
            figures[f"level_{level}"] = stages | {"sleep_and_wake_ms": at_most(1000, stages["sleep_and_wake_ms"])}
        return figures | {"handoff_after_ms": handoff(engine, 512)["handoff_ms"]}


def memory() -> Figures:
    """A node's resident memory after the batch workload, beyond its libraries, its weights and its KV pool."""
    bare = "import psutil, pdray.actors.node.driver; print(psutil.Process().memory_info().rss)"
    libraries = int(subprocess.check_output([sys.executable, "-c", bare]))
    peer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=DTYPE)
    weights = sum(tensor.nbytes for tensor in peer.parameters())
    config, kv_tokens = peer.config, 8192
    pool = kv_tokens * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * DTYPE.itemsize
    with pdray.launch(SMOL, prefill=0, device="cpu", kv_tokens=kv_tokens) as engine:
        engine.generate(prompts(32, 256), sampled(64))  # enough to touch every page
        resident = psutil.Process(engine.nodes()[0]["pid"]).memory_info().rss
    return {"resident_mb": resident / 1e6, "beyond_mb": at_most(300, (resident - libraries - weights - pool) / 1e6)}


def idle() -> Figures:
    """Every process of an engine with one node of each role and a gateway: Ray's and this one included."""
    with pdray.launch(SMOL, device="cpu", port=0) as engine:
        engine.generate(prompts(1, 128), sampled(4))
        time.sleep(2)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(20)
        used = sum(sum(process.cpu_times()[:2]) for process in family) - before
    return {"processes": len(family), "percent_of_one_core": 100 * used / 20}


if __name__ == "__main__":
    main(
        __doc__,
        {
            run.__name__: run
            for run in (throughput, hybrid, disaggregation, handoff_time, pause, update, sleep, memory, idle)
        },
    )
