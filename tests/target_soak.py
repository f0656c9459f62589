"""The setup that pdray is made for, in small: Qwen3.5-MoE in FP8, four data-parallel ranks, updates in place."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace

from tests.engines import Checkpoint, fresh_prompt, launch, params, total
from tests.fp8 import save_fp8_model
from tests.models import HYBRID
from tests.soak import Soak, soak

SETTINGS = {
    "dp_attention": 4,
    "kv_tokens": 1536,
    "max_running_requests": 4,  # and so 8 states
    "host_cache_tokens": 32768,
    "chunk_tokens": 256,
    "min_handoff_tokens": 24,
    "overlap": True,
}


class Episodes(Soak):
    """A long first prompt, and then short turns. Half of them rewrite the last answer, as Qwen's template does.

    An update retires the cache, so the turn after one is never cached. In training that is one turn in many. Here most
    updates come at once, to meet work in every stage, and every twelfth waits for forty turns of each conversation.
    """

    num_turns = 0

    async def await_work(self, version, num_updates, conversations):
        turns_due = self.num_turns + (40 * conversations if version % 12 == 6 else self.random.choice([0, 1]))
        while self.num_turns < turns_due:
            await asyncio.sleep(0.005)

    async def converse(self):
        history, cached_by = [], None
        while self.running:
            history = history if len(history) < 900 else []
            prompt = history + fresh_prompt(self.random.randint(4, 40) if history else self.random.randint(300, 400))
            length, oldest, samples = self.random.randint(1, 6), self.committed, defaultdict(list)
            self.counts["samples sent"] += (size := 1 if history and self.random.random() < 0.9 else 2)
            async for piece in self.engine.aio.stream(prompt, params(length, n=size)):
                samples[piece.sample_index].append(piece)
            self.streams += [(prompt, pieces, length, oldest) for pieces in samples.values()]
            self.num_turns += 1

            results = [pieces[-1] for pieces in samples.values()]
            cached = min(result.cached_tokens for result in results)  # a sibling's hit says nothing of the last turn
            is_undisturbed = cached_by == results[0].prefill_weight_versions[-1].version
            for kind in ["later turns", "undisturbed turns"][: 1 + is_undisturbed] if history else []:
                self.counts.update({kind: 1, f"{kind}: tokens": len(prompt), f"{kind}: cached": cached})
            answer = [token for piece in samples[0] for token in piece.token_ids]
            history = self.random.choice([prompt + answer, prompt[:-3] + answer[1:]])
            cached_by = results[0].prefill_weight_versions[0].version


def _checkpoint(folder, seed):
    saved = save_fp8_model(folder / str(seed), HYBRID, seed)
    return SimpleNamespace(folder=saved.folder, tensors=lambda: saved.tensors, oracle=Checkpoint(saved.twin).oracle)


def soak_target(folder, num_updates):
    checkpoints = [_checkpoint(folder, seed) for seed in range(3)]
    with launch(checkpoints[0], **SETTINGS) as engine:
        counts = soak(engine, checkpoints, num_updates, modes=["in_place"], kind=Episodes)
        counts["states restored from the host tier"] = total(engine, "host_states_loaded")
    return counts
