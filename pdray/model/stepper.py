"""Runs the scheduler's plans against one allocation of weights and KV."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pdray.model.arithmetic import arithmetic_for
from pdray.model.backend import Backend
from pdray.model.batch import Batch, Integers, token_table
from pdray.model.config import RunnerConfig
from pdray.model.decoder import Decoder
from pdray.model.graphs import Graphs, forward_sizes, padded
from pdray.model.head import Head, Picks
from pdray.model.host_tier import HostTier
from pdray.model.kv_cache import KVCache
from pdray.model.ranks import RankGroup
from pdray.model.rewind import prepare_rewind
from pdray.model.scoring import Scores, score_prompt
from pdray.model.upload import upload
from pdray.model.weight_buffer import WeightTensors
from pdray.protocol.plan import PENDING_TOKEN, PageGrant, RowKind, Sampling, SlotSetup, StepPlan, StepResult


@dataclass
class _LaunchedStep:
    """Host tensors, which may be read once the last mark has passed. On a CPU they are ready at once."""

    picks: Picks | None = None
    sample: Callable[[Mapping[int, bytes]], Picks] | None = None  # what is left to do, while it lacks its masks
    prompt_scores: list[list[Scores]] = field(default_factory=list)
    routes: tuple[Tensor, ...] = ()
    marks: list[torch.cuda.Event] = field(default_factory=list)  # after each eager layer, and at the end


class Stepper:
    """Owns each slot's state, and the graphs. Those hold addresses, so it lasts only as long as its memory."""

    def __init__(
        self,
        config: RunnerConfig,
        tensors: WeightTensors,
        cache: KVCache,
        host_tier: HostTier | None,
        backend: Backend,
        group: RankGroup | None,
    ) -> None:
        self.tensors = tensors
        self._config, self._cache, self._host_tier = config, cache, host_tier
        self._data_parallel, self._device = config.shard.data_parallel, torch.device(config.device)
        self._decoder = Decoder(config, tensors, cache, backend.kernels, group)
        self._head = Head(config, self._decoder.logits, group)
        self._launched: deque[_LaunchedStep] = deque()
        self.num_marks_passed = 0
        self._graphs = None
        if backend.capture and config.decodes:
            sizes = forward_sizes(config)
            hidden = cache.pool.new_zeros(sizes[-1], config.spec.hidden_size)
            padding = np.concatenate([cache.padding_token, cache.idle_grant])
            self._graphs = Graphs(self._forward_from_table, backend.capture, sizes, padding, hidden)
            self._head.use_graphs(backend.capture, hidden)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> None:
        assert not (self._launched and self._launched[-1].sample), "the last step has yet to sample"
        self._cache.fork(plan)
        host_tier = self._host_tier if plan.uses_host_tier else None
        if host_tier:
            host_tier.start(self._cache, plan)
        for setup in plan.setups:
            self._head.set_up(setup)
        step = _LaunchedStep()
        # A data-parallel rank with no row still has to run its experts for the others.
        if most_tokens := plan.most_tokens if self._data_parallel else len(plan.token_ids):
            self._compute(plan, most_tokens, step)
        else:
            self._cache.grant(plan.grants)
        if host_tier:
            host_tier.finish()
        step.routes = self._cache.read_routes(plan.route_reads)
        self._mark(step)
        self._launched.append(step)

    @torch.inference_mode()
    def sample(self, masks: Mapping[int, bytes]) -> None:
        step = self._launched[-1]
        assert step.sample is not None
        step.picks, step.sample = step.sample(masks), None
        self._mark(step)

    def collect(self) -> StepResult:
        step = self._launched.popleft()
        assert step.sample is None
        for mark in step.marks:
            # A query keeps the GIL, whereas each wait has to win it back.
            if not mark.query():  # type: ignore[no-untyped-call]
                mark.synchronize()
            self.num_marks_passed += 1
        token_ids, logprobs, output_scores = step.picks.read() if step.picks else ([], [], {})
        return StepResult(
            token_ids,
            logprobs,
            output_scores,
            [[entry for scores in run for entry in scores.read()] for run in step.prompt_scores],
            [routes.numpy().astype("<i4").tobytes() for routes in step.routes],
        )

    def _compute(self, plan: StepPlan, most_tokens: int, step: _LaunchedStep) -> None:
        table = token_table(plan) if plan.slots else self._cache.padding_token
        rewind = None
        if plan.states and RowKind.DRAFT in plan.kinds:
            rewind = prepare_rewind(plan, self._cache, self._decoder)
        graphs = self._graphs if self._graphs and self._graphs.covers(most_tokens) else None
        if graphs:
            hidden = graphs.run(self._with_grants(table, plan.grants), most_tokens)
        else:
            self._cache.grant(plan.grants)
            counts, starts = np.array(plan.counts or [1]), np.array(plan.starts or [0])
            batch = Batch.from_table(upload(table, self._device), counts, plan.num_decodes, starts)
            hidden = self._decoder.forward(self._resolved(batch), most_tokens, lambda: self._mark(step))
        arithmetic = arithmetic_for(self._config)
        step.prompt_scores = [score_prompt(run, hidden, self._decoder.logits, arithmetic) for run in plan.score_runs]

        def sample(masks: Mapping[int, bytes]) -> Picks:
            picks = self._head.sample(plan, hidden, masks, replayed=graphs is not None)
            if rewind:
                rewind(picks.on_device[:, 0].long())
            return picks

        if plan.matchers:
            step.sample = sample
        elif plan.sampled_rows:
            step.picks = sample({})

    def _with_grants(self, table: Integers, grants: list[PageGrant]) -> Integers:
        """Each token carries one page to the page table. A step with more pages than that sends them ahead."""
        cache, num_tokens = self._cache, table.shape[1]
        if sum(len(grant.pages) for grant in grants) > num_tokens:
            cache.grant(grants)
            grants = []
        return np.concatenate([table, padded(cache.grant_table(grants), cache.idle_grant, num_tokens)])

    def _forward_from_table(self, table: Tensor) -> Tensor:
        """Runs every token as a decode row, so that one graph serves any mix of decodes and prefills.

        That is exact, because a layer stores all of the step's keys before any token attends, and a token reads
        only up to its own position. A prompt's tokens have the same pages, so they share the reading of them.
        Recurrent layers take the tokens that share a state in order.
        """
        self._cache.write_grants(table[-2:])
        return self._decoder.forward(self._resolved(Batch.of_decodes(table[:-2])))

    def _resolved(self, batch: Batch) -> Batch:
        pending = batch.token_ids == PENDING_TOKEN
        return replace(batch, token_ids=torch.where(pending, self._head.last_tokens[batch.slots], batch.token_ids))

    def _mark(self, step: _LaunchedStep) -> None:
        if self._device.type == "cuda":
            step.marks.append(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
            step.marks[-1].record()

    def warm_up(self) -> None:
        """Compiles kernels before a request has to wait for that. Slot 0 still has only the padding page."""
        config = self._config
        for graphs in [self._graphs, *self._head.graphs.values()] if self._graphs else []:
            graphs.capture_all()
        most = config.max_step_tokens if config.device == "cuda" else 2
        longest = min(most, config.context_length)
        openings = [([count], Sampling()) for count in range(2048, longest, 1024)]  # cuDNN has a plan for each
        fullest = _prompt_lengths(most, longest)
        if config.spec.quantization:  # its products have tiles for a step of middling size too
            openings.append((_prompt_lengths(min(most, 64), longest), Sampling()))
        for counts, sampling in *openings, (fullest, Sampling(top_p=0.5)), ([1], Sampling(temperature=0)):
            zeros, num_tokens = [0] * len(counts), sum(counts)
            plan = StepPlan(slots=zeros, starts=zeros, counts=counts, token_ids=[0] * num_tokens)
            plan.kinds = [RowKind.DECODE if config.decodes and num_tokens == 1 else RowKind.PREFILL] * len(counts)
            plan.most_tokens = num_tokens
            if self._cache.padding_state is not None:
                plan.states = [self._cache.padding_state] * len(counts)
            if config.decodes:
                plan.setups, plan.sampled_rows = [SlotSetup(0, sampling, 0, counts[0], [])], [0]
            self.launch(plan)
            self.collect()
        self._cache.clear_padding()  # weights that are yet to come may not be finite


def _prompt_lengths(total: int, longest: int) -> list[int]:
    return [min(longest, total - first) for first in range(0, total, longest)]
