"""What `GRPOTrainer` calls in place of TRL's `VLLMGeneration`."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from trl.generation.vllm_generation import VLLMGeneration

from pdray.client.engine import Engine
from pdray.integrations.trl.engines import TrainersEngine
from pdray.integrations.trl.processes import on_main
from pdray.integrations.trl.results import require_finished
from pdray.integrations.trl.updates import Updater
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.masks import SamplingMask
from pdray.protocol.params import SamplingParams

Tokens = list[int]


class _Sample(NamedTuple):
    token_ids: Tokens
    logprobs: list[float]
    masks: SamplingMask | None  # as lists only in the process that trains on them, since those are far larger


class PdrayGeneration(VLLMGeneration):
    """Every process makes each call."""

    def _init_vllm(self) -> None:
        """The engine comes with `attach`, once nothing else can refuse the configuration."""

    def attach(
        self, engine: TrainersEngine, sampling: SamplingParams, get_step: Callable[[], int], *, sleeps: bool
    ) -> None:
        self._engine, self._sampling, self._get_step, self.sleeps = engine.handle, sampling, get_step, sleeps
        self._updater = Updater(self.accelerator, engine)

    def sync_weights(self) -> None:
        if self.sleeps:
            torch.cuda.empty_cache()
            self.accelerator.wait_for_everyone()
        on_main(self.accelerator, lambda: self._main_engine.wake_up(["weights"]))  # nothing, if it is awake
        self._updater.update(self.model, weight_version=self._get_step())
        if self.sleeps:
            torch.cuda.empty_cache()  # of what merging and sending took
            self.accelerator.wait_for_everyone()
        on_main(self.accelerator, lambda: self._main_engine.wake_up(["kv_cache"]))

    def sleep(self) -> None:
        """Drops the weights, unless they are an adapter's base. `sync_weights` must come before the next `generate`."""
        level = 1 if self._updater.sends_adapter(self.model) else 2
        self.accelerator.wait_for_everyone()
        on_main(self.accelerator, lambda: self._main_engine.sleep(level))

    def generate(
        self, prompts: list[Tokens], images: list[Any] | None, num_generations: int, profiler: Any = None
    ) -> tuple[list[Tokens], list[Tokens], list[list[list[float]]], list[list[Tokens]], list[list[Tokens]] | None]:
        """One completion for each of `prompts`, which TRL has already repeated. Processes may bring unequal numbers."""
        by_process, with_images = zip(*gather_object([(prompts, any(images or ()))]), strict=True)
        if any(with_images):
            raise InvalidRequestError("pdray cannot be used with images: it reads only text")
        with profiler or contextlib.nullcontext():
            samples = on_main(self.accelerator, lambda: self._sample(itertools.chain(*by_process)))
        start = sum(map(len, by_process[: self.accelerator.process_index]))
        own = samples[start : start + len(prompts)]
        completions = [sample.token_ids for sample in own]
        logprobs = [[[logprob] for logprob in sample.logprobs] for sample in own]
        masks = [list(sample.masks or ()) for sample in own] if self.return_sampling_mask else None
        return prompts, completions, logprobs, [[[token] for token in ids] for ids in completions], masks

    @property
    def _main_engine(self) -> Engine:
        assert self._engine is not None, "only the main process holds the engine"
        return self._engine

    def _sample(self, prompts: Iterable[Tokens]) -> list[_Sample]:
        # A group's prompts are compared, not assumed equal: an environment may give each sample its own.
        groups = [(prompt, len(list(repeats))) for prompt, repeats in itertools.groupby(prompts)]
        if not groups:
            return []
        # The trainer seeds `random`, and keeps its state in checkpoints.
        params = [dataclasses.replace(self._sampling, n=n, sampling_seed=random.getrandbits(63)) for _, n in groups]
        results = self._main_engine.generate(
            [prompt for prompt, _ in groups], params, wait_for_room=True, return_sampling_mask=self.return_sampling_mask
        )
        return [
            _Sample(result.token_ids, result.logprobs, result.sampling_mask) for result in require_finished(results)
        ]
