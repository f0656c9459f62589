"""Multi-turn requests without rest, on two nodes of each role, through updates in every mode.

python -m tests.soak --updates 1000
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from tests.engines import TRANSPORTS, Checkpoint, assert_sound, fresh_prompt, launch, params, total
from tests.models import save_random_model
from tests.version_oracle import check_stream

MODES = ("retract", "in_place", "abort", "drain")
CONVERSATIONS = 8


class Soak:
    def __init__(self, engine, checkpoints, seed):
        self.engine, self.checkpoints, self.random = engine, checkpoints, random.Random(seed)
        self.models = {"default": checkpoints[0].oracle.model}
        self.modes = {}
        self.committed = 0
        self.counts = Counter()
        self.running = True

    async def run(self, num_updates):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(CONVERSATIONS):
                tasks.create_task(self.converse())
            for version in range(1, num_updates + 1):
                await asyncio.sleep(self.random.uniform(0, 0.15))
                await asyncio.to_thread(self.update, version)
            self.running = False

    def update(self, version):
        checkpoint, mode = self.checkpoints[version % len(self.checkpoints)], self.random.choice(MODES)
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
        self.counts[f"{mode} updates"] += 1

    async def converse(self):
        history = []
        while self.running:
            history = (history if len(history) < 400 else []) + fresh_prompt(self.random.randint(1, 120))
            length, oldest, samples = self.random.randint(1, 40), self.committed, defaultdict(list)
            self.counts["samples sent"] += 2
            async for piece in self.engine.stream_async(history, params(length, n=2)):
                samples[piece.sample_index].append(piece)
            for pieces in samples.values():
                self.check(history, pieces, length, oldest)
            history += [token for piece in samples[0] for token in piece.token_ids]

    def check(self, prompt, pieces, length, oldest):
        last, num_tokens = pieces[-1], sum(len(piece.token_ids) for piece in pieces)
        assert [piece for piece in pieces if piece.finish_reason] == [last]
        assert num_tokens == length or last.finish_reason.message == "aborted by a pause"
        versions = [int(span.version.replace("default", "0")) for span in last.prefill_weight_versions]
        assert min(versions, default=oldest) >= oldest, "KV from older weights served a new request"
        assert len(versions) <= 1 or self.modes[str(versions[-1])] == "in_place"
        assert all(self.modes[span.version] != "abort" for span in last.weight_versions[1:])
        self.counts.update(
            {
                "samples ended": 1,
                "samples that spanned versions": len(last.weight_versions) > 1,
                "tokens": num_tokens,
                "tokens checked": check_stream(prompt, pieces, self.models),
                "prompt tokens cached": last.cached_tokens,
            }
        )


def soak(checkpoints, num_updates, transport="direct", seed=0):
    settings = {"prefill": 2, "decode": 2, "kv_tokens": 8192, "chunk_tokens": 64, "min_handoff_tokens": 24}
    with launch(checkpoints[0], transport, **settings, overlap=True) as engine:
        pids = [node["pid"] for node in engine.nodes()]
        run = Soak(engine, checkpoints, seed)
        asyncio.run(run.run(num_updates))

        assert run.counts["samples ended"] == run.counts["samples sent"]
        assert total(engine, "failed_handoffs") == 0
        assert [node["pid"] for node in engine.nodes()] == pids
        assert all(node["kv_bytes_sent"] + node["kv_bytes_received"] for node in engine.nodes())
        assert len(set(engine.weights_checksums().values())) == 1
        assert_sound(engine, checkpoints[num_updates % len(checkpoints)])
    return run.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--transport", choices=TRANSPORTS, default="direct")
    parser.add_argument("--seed", type=int, default=0)
    arguments, began = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        models = [Checkpoint(save_random_model(Path(folder, str(seed)), seed=seed)) for seed in range(3)]
        counts = soak(models, arguments.updates, arguments.transport, arguments.seed)
    print(*(f"{count:9,} {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"passed in {time.monotonic() - began:.0f} s")
