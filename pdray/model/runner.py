"""Runs the scheduler's plans on one device."""

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pdray.model.backend import Backend, backend_for
from pdray.model.batch import Batch, padding_table, token_table
from pdray.model.config import RunnerConfig
from pdray.model.decoder import Decoder
from pdray.model.graphs import DecodeGraphs
from pdray.model.host_tier import HostTier
from pdray.model.kv_cache import KVCache
from pdray.model.linear import limit_kernel_caches
from pdray.model.ranks import RankGroup
from pdray.model.sampling.sampler import Sampler
from pdray.model.scoring import Scores, score, score_prompt
from pdray.model.sizing import has_room_to_stage, size_pool
from pdray.model.upload import upload
from pdray.model.weights import Weights
from pdray.protocol.plan import PENDING_TOKEN, Sampling, SlotSetup, StepPlan, StepResult
from pdray.protocol.weight_layout import WeightLayout

__all__ = ["Runner", "RunnerConfig"]


@dataclass
class _LaunchedStep:
    """Host tensors, which may be read once `done` has passed. On a CPU they are ready at once."""

    token_ids: Tensor = field(default_factory=lambda: torch.empty(0))
    logprobs: Tensor = field(default_factory=lambda: torch.empty(0))
    ranked_rows: list[int] = field(default_factory=list)
    output_scores: Scores | None = None
    prompt_scores: list[list[Scores]] = field(default_factory=list)
    routes: tuple[Tensor, ...] = ()
    done: torch.cuda.Event | None = None


class Runner:
    """Owns the weights, the KV pool and each slot's state. Use it only from the thread that built it."""

    def __init__(self, config: RunnerConfig, backend: Backend | None = None, group: RankGroup | None = None) -> None:
        """The ranks of a group must be built at the same time, and then launch the same number of plans."""
        assert (group.size if group else 1) == config.shard.num_ranks
        self._data_parallel = config.shard.data_parallel
        self._tensor_group = group if config.shard.tensor_ranks > 1 else None
        spec, dtype = config.spec, getattr(torch, config.dtype)
        self.geometry = size_pool(config)
        self._device = torch.device(config.device)
        torch.set_num_threads(config.threads)
        if config.device == "cuda":
            # UCX cannot share expandable segments between processes, and silently takes a far slower path.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        else:
            limit_kernel_caches()
        backend = backend or backend_for(config.device)

        self.weights = Weights(
            WeightLayout(spec, config.shard), dtype, self._device, has_room_to_stage(config, self.geometry)
        )
        self._cache = KVCache(config, self.geometry)
        self.kv = self._cache.pool
        self._decoder = Decoder(config, self.weights.tensors, self._cache, backend.kernels, group)
        self._sampler = Sampler(config.max_sequences, spec.vocab_size, self._device)
        self._last_tokens = torch.zeros(config.max_sequences + 1, dtype=torch.int64, device=self._device)
        self._launched: deque[_LaunchedStep] = deque()
        self._graphs = None
        if backend.capture and config.decodes:
            outputs = self.kv.new_empty(config.max_sequences, spec.hidden_size)
            self._graphs = DecodeGraphs(self._forward, backend.capture, outputs, self._cache.padding_slot)
        self._warm_up(config)
        if self.geometry.num_host_pages:
            self._host_tier = HostTier(self.kv, self.geometry.num_host_pages)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> None:
        """Starts a step. On a GPU this only queues work, and waits for none of it."""
        self._cache.grant(plan.grants)
        self._cache.fork(plan.forks)
        if plan.saves or plan.loads:
            self._host_tier.start(plan.saves, plan.loads)
        for setup in plan.setups:
            self._sampler.set_up(setup)
        step = _LaunchedStep()
        if plan.slots or (self._data_parallel and plan.most_tokens):
            hidden = self._compute(plan)
            step.prompt_scores = [score_prompt(run, hidden, self._decoder.logits) for run in plan.score_runs]
            if plan.sampled_rows:
                self._sample(plan, hidden, step)
        if plan.saves or plan.loads:
            self._host_tier.finish()
        step.routes = self._cache.read_routes(plan.route_reads)
        if self._device.type == "cuda":
            step.done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            step.done.record()
        self._launched.append(step)

    def collect(self) -> StepResult:
        """Waits for the oldest step that has been launched. Its KV and its page copies are then complete."""
        step = self._launched.popleft()
        if step.done is not None:
            step.done.synchronize()
        return StepResult(
            step.token_ids.tolist(),
            step.logprobs.tolist(),
            dict(zip(step.ranked_rows, step.output_scores.read(), strict=True)) if step.output_scores else {},
            [[entry for scores in run for entry in scores.read()] for run in step.prompt_scores],
            [routes.numpy().astype("<i4").tobytes() for routes in step.routes],
        )

    def _compute(self, plan: StepPlan) -> Tensor:
        # A data-parallel rank with no row still has to run its experts for the others.
        table = token_table(plan) if plan.slots else padding_table(self._cache.padding_slot)
        counts = np.array(plan.counts or [1])
        most_tokens, any_prefill = table.shape[1], table.shape[1] > len(counts)
        if self._data_parallel:
            most_tokens, any_prefill = plan.most_tokens, plan.any_prefill
        if self._graphs and not any_prefill and self._graphs.covers(most_tokens):
            return self._graphs.run(table, most_tokens)
        batch = Batch.from_table(upload(table, self._device), counts, np.array(plan.starts or [0]))
        return self._forward(batch, most_tokens)

    def _forward(self, batch: Batch, most_tokens: int = 0) -> Tensor:
        pending = batch.token_ids == PENDING_TOKEN
        token_ids = torch.where(pending, self._last_tokens[batch.slots], batch.token_ids)
        return self._decoder.forward(replace(batch, token_ids=token_ids), most_tokens)

    def _sample(self, plan: StepPlan, hidden: Tensor, step: _LaunchedStep) -> None:
        rows = np.stack([plan.slots, np.add(plan.starts, plan.counts), np.cumsum(plan.counts) - 1])
        rows = rows.take(plan.sampled_rows, axis=1)
        slots, positions, _ = rows
        device_slots, _, last_of_row = upload(rows, self._device).unbind()
        logits = self._decoder.logits(hidden[last_of_row])
        if logprob_specs := self._sampler.logprob_specs(slots):
            step.ranked_rows = ranked = list(logprob_specs)
            device_rows = upload(np.array(ranked), self._device)
            reported = self._sampler.reported_logits(logits[device_rows], slots[ranked], positions[ranked])
        token_ids, logprobs = self._sampler.sample(logits, slots, positions)
        if self._tensor_group:
            # A sum in another order can tip a near tie, after which the ranks would compute different texts.
            self._tensor_group.follow_first(token_ids)
        if logprob_specs:
            step.output_scores = score(reported, token_ids[device_rows], list(logprob_specs.values()))
        self._last_tokens[device_slots] = token_ids
        step.token_ids, step.logprobs = (part.to("cpu", non_blocking=True) for part in (token_ids, logprobs))

    def _warm_up(self, config: RunnerConfig) -> None:
        """Compiles kernels before a request has to wait for that. Slot 0 still has only the padding page."""
        chunk = min(config.max_step_tokens, config.context_length) if config.device == "cuda" else 2
        openings = [(count, Sampling()) for count in range(2048, chunk, 1024)]  # cuDNN has a plan for each
        for count, sampling in *openings, (chunk, Sampling(top_p=0.5)), (1, Sampling(temperature=0)):
            plan = StepPlan(slots=[0], starts=[0], counts=[count], token_ids=[0] * count)
            plan.most_tokens, plan.any_prefill = count, count > 1
            if config.decodes:
                plan.setups, plan.sampled_rows = [SlotSetup(0, sampling, 0, count, [])], [0]
            self.launch(plan)
            self.collect()
