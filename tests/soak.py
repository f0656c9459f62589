"""Multi-turn requests without rest, on pools too small for them, through updates.

python -m tests.soak --updates 1000
python -m tests.soak --updates 100 --dp-attention 4 --conversations 384 --modes in_place
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from tests.engines import TRANSPORTS, Checkpoint, assert_sound, fresh_prompt, launch, params, total
from tests.models import save_random_model
from tests.version_oracle import check_stream

MODES = ("retract", "in_place", "abort", "drain")
SETTINGS = {
    "kv_tokens": 1024,
    "host_cache_tokens": 16384,
    "chunk_tokens": 64,
    "min_handoff_tokens": 24,
    "overlap": True,
}


class Soak:
    def __init__(self, engine, checkpoints, seed, modes):
        self.engine, self.checkpoints, self.random = engine, checkpoints, random.Random(seed)
        self.models = {"default": checkpoints[0].oracle.model}
        self.allowed_modes, self.modes = modes, {}
        self.committed = self.num_tokens = 0
        self.counts, self.streams, self.loads = Counter(), [], []
        self.running = True

    async def run(self, num_updates, conversations):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(conversations):
                tasks.create_task(self.converse())
            for version in range(1, num_updates + 1):
                await self.await_work(version, num_updates, conversations)
                await asyncio.to_thread(self.update, version)
            self.running = False

    async def await_work(self, version, num_updates, conversations):
        # Paced by work and not by time. One that follows at once falls within the last one's recomputes.
        tokens_due = self.num_tokens + conversations * self.random.choice([0, 0, 1, 2, 4])
        # An update empties the caches, so one waits for three turns: only then does the host tier restore.
        streams_due = len(self.streams) + 6 * conversations * (version == num_updates // 2)
        while self.num_tokens < tokens_due or len(self.streams) < streams_due:
            await asyncio.sleep(0.005)

    def update(self, version):
        checkpoint, mode = self.checkpoints[version % len(self.checkpoints)], self.random.choice(self.allowed_modes)
        self.models[str(version)], self.modes[str(version)] = checkpoint.oracle.model, mode
        match self.random.choice(["tensors", "disk", "staged"]):
            case "tensors":
                self.engine.update_weights(checkpoint.tensors(), version, mode=mode)
            case "disk":
                self.engine.pause_generation(mode)
                self.engine.update_weights_from_disk(checkpoint.folder, version)
                self.engine.continue_generation()
            case "staged":
                self.engine.stage_weights(checkpoint.tensors())
                self.engine.commit_weights(mode, weight_version=version)
        self.committed = version
        if version % 10 == 1:
            self.loads.append(sum(node["load"] for node in self.engine.nodes() if node["role"] == "decode"))
        self.counts[f"{mode} updates"] += 1

    async def converse(self):
        history = []
        while self.running:
            history = (history if len(history) < 400 else []) + fresh_prompt(self.random.randint(1, 120))
            length, oldest, samples = self.random.randint(1, 40), self.committed, defaultdict(list)
            self.counts["samples sent"] += 2
            scores = {"logprob_start_len": len(history) // 2} if self.random.random() < 0.1 else {}
            async for piece in self.engine.aio.stream(history, params(length, n=2), **scores):
                samples[piece.sample_index].append(piece)
                self.num_tokens += len(piece.token_ids)
            self.streams += [(history, pieces, length, oldest) for pieces in samples.values()]
            history = history + [token for piece in samples[0] for token in piece.token_ids]

    def check(self, prompt, pieces, length, oldest):
        last, num_tokens = pieces[-1], sum(len(piece.token_ids) for piece in pieces)
        assert [piece for piece in pieces if piece.finish_reason] == [last]
        assert num_tokens == length or last.finish_reason.message == "aborted by a pause"
        versions = [int(span.version.replace("default", "0")) for span in last.prefill_weight_versions]
        assert min(versions, default=oldest) >= oldest, "KV from older weights served a new request"
        assert all(self.modes[span.version] == "in_place" for _, spans in last.kv_versions for span in spans[1:])
        assert all(self.modes[span.version] not in ("abort", "drain") for span in last.weight_versions[1:])
        self.counts.update(
            {
                "samples ended": 1,
                "samples that spanned versions": len(last.weight_versions) > 1,
                "recomputes that spanned versions": sum(len(spans) > 1 for _, spans in last.kv_versions[1:]),
                "tokens": num_tokens,
                "tokens checked": check_stream(prompt, pieces, self.models),
                "prompt tokens cached": last.cached_tokens,
            }
        )


def soak(engine, checkpoints, num_updates, conversations=8, modes=MODES, seed=0, kind=Soak):
    """The engine must serve the first checkpoint, as version "default"."""
    pids, failures = [node["pid"] for node in engine.nodes()], total(engine, "failed_handoffs")
    run, restored = kind(engine, checkpoints, seed, modes), total(engine, "host_pages_loaded")
    began = time.monotonic()
    asyncio.run(run.run(num_updates, conversations))
    run.counts["seconds of updates"] = round(time.monotonic() - began)
    for stream in run.streams:  # only now, as the oracle is slow enough to keep load from the engine
        run.check(*stream)
    run.counts["samples under way at the median update"] = statistics.median_low(run.loads)

    assert run.counts["samples ended"] == run.counts["samples sent"]
    assert run.counts["tokens checked"] == run.counts["tokens"] > 0
    assert total(engine, "failed_handoffs") == failures
    assert [node["pid"] for node in engine.nodes()] == pids
    assert all(node["kv_bytes_sent"] + node["kv_bytes_received"] for node in engine.nodes())
    assert len(set(engine.weights_checksums().values())) == 1
    assert_sound(engine, checkpoints[num_updates % len(checkpoints)])
    return run.counts + Counter({"pages restored from the host tier": total(engine, "host_pages_loaded") - restored})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--transport", choices=TRANSPORTS, default="direct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--dp-attention", type=int, help="one node of each role with MoE, not two of a dense model")
    arguments, began = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)
    family, settings = "llama", {"prefill": 2, "decode": 2}
    if ranks := arguments.dp_attention:
        tokens = 128 * arguments.conversations // ranks  # about half of what a rank's conversations hold
        family, settings = "qwen3_moe", {"dp_attention": ranks, "kv_tokens": tokens, "host_cache_tokens": 8 * tokens}
    with tempfile.TemporaryDirectory() as folder:
        models = [Checkpoint(save_random_model(Path(folder, str(seed)), family, seed)) for seed in range(3)]
        with launch(models[0], arguments.transport, **SETTINGS | settings) as engine:
            counts = soak(engine, models, arguments.updates, arguments.conversations, arguments.modes, arguments.seed)
    print(*(f"{count:9,} {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"passed in {time.monotonic() - began:.0f} s")
