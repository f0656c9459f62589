"""The second half of a step: from hidden states to each row's next token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdray.model.arithmetic import arithmetic_for
from pdray.model.batch import Integers
from pdray.model.config import RunnerConfig
from pdray.model.graphs import Capture, Graphs, head_sizes
from pdray.model.ranks import RankGroup
from pdray.model.sampling.drafts import Drafts
from pdray.model.sampling.pick import PICK_MODES, PickMode, pick
from pdray.model.sampling.sampler import Sampler
from pdray.model.scoring import Scores
from pdray.model.upload import download, upload
from pdray.protocol.plan import SlotSetup, StepPlan


@dataclass(frozen=True)
class Picks:
    """Host tensors that are being filled."""

    pairs: Tensor  # [row, token id or logprob] in float64, which holds both exactly
    on_device: Tensor  # the same, until the next step
    ranked_rows: list[int] = field(default_factory=list)
    scores: Scores | None = None

    def read(self) -> tuple[list[int], list[float], dict[int, bytes]]:
        token_ids, logprobs = self.pairs.numpy().T
        scores = dict(zip(self.ranked_rows, self.scores.read(), strict=True)) if self.scores else {}
        return token_ids.astype(np.int64).tolist(), logprobs.tolist(), scores


class Head:
    """`last_tokens` holds what each slot sampled last, on the device, unless that step had drafts for it."""

    def __init__(self, config: RunnerConfig, logits_of: Callable[[Tensor], Tensor], group: RankGroup | None) -> None:
        self._logits_of = logits_of
        self._tensor_group = group if config.shard.tensor_ranks > 1 else None
        self._device = torch.device(config.device)
        self._num_slots, self._most_rows = config.max_sequences, config.max_sampled_rows
        self._arithmetic = arithmetic_for(config)
        self._sampler = Sampler(self._num_slots, config.spec.vocab_size, self._device, self._arithmetic)
        self.last_tokens = torch.zeros(self._num_slots + 1, dtype=torch.int64, device=self._device)
        self.graphs: dict[PickMode, Graphs] = {}
        self._masked_graphs: dict[PickMode, Graphs] = {}  # captured only when a grammar first needs them

    def use_graphs(self, capture: Capture, hidden: Tensor) -> None:
        """`hidden` is where the graphs of the forward pass leave their outputs."""
        pairs = hidden.new_empty(self._most_rows, 2, dtype=torch.float64)
        first = np.zeros(1, np.int64)
        padding = np.concatenate([[first, first + self._num_slots], self._sampler.table(first, first)])
        sizes, masked_padding = head_sizes(self._most_rows), np.concatenate([padding, [first]])
        for mode in PICK_MODES:
            self.graphs[mode] = Graphs(partial(self._pick_from_table, hidden, mode), capture, sizes, padding, pairs)
            masked = partial(self._pick_under_masks, hidden, mode)
            self._masked_graphs[mode] = Graphs(masked, capture, sizes, masked_padding, pairs)

    def set_up(self, setup: SlotSetup) -> None:
        self._sampler.set_up(setup)

    def sample(self, plan: StepPlan, hidden: Tensor, masks: Mapping[int, bytes], *, replayed: bool) -> Picks:
        """`masks` go by entry of the sampled rows. `replayed` says that `hidden` came from a graph."""
        rows = np.stack([np.cumsum(plan.counts) - 1, plan.slots, np.add(plan.starts, plan.counts)])
        rows = rows.take(plan.sampled_rows, axis=1)
        _, slots, positions = rows
        sampler, places = self._sampler, np.zeros_like(slots)
        if plan.matchers:
            places[list(masks)] = np.arange(1, 1 + len(masks))
            sampler.allowed.load(list(masks.values()))
        if not replayed or sampler.adjusts(slots, positions) or sampler.logprob_specs(slots):
            return self._sample_eagerly(hidden, rows, places, Drafts.of(plan))
        table = np.concatenate([rows[:2], sampler.table(slots, positions)])
        if plan.matchers:  # even with no mask, so that every rank replays, and first captures, the same graph
            pairs = self._masked_graphs[sampler.mode(slots)].run(np.vstack([table, places]))
        else:
            pairs = self.graphs[sampler.mode(slots)].run(table)
        return Picks(download(pairs), pairs)

    def _pick_under_masks(self, hidden: Tensor, mode: PickMode, table: Tensor) -> Tensor:
        return self._pick_from_table(hidden, mode, table[:-1], partial(self._sampler.allowed.apply, places=table[-1]))

    def _pick_from_table(
        self, hidden: Tensor, mode: PickMode, table: Tensor, adjust: Callable[[Tensor], object] | None = None
    ) -> Tensor:
        last_of_row, slots = table[:2]
        picked = pick(self._logits_of(hidden[last_of_row]), table[2:], mode, self._arithmetic, adjust)
        return self._record_tokens(slots, picked.tokens, picked.logprobs)

    def _sample_eagerly(self, hidden: Tensor, rows: Integers, places: Integers, drafts: Drafts) -> Picks:
        _, slots, positions = rows
        last_of_row, device_slots, _ = upload(rows, self._device)
        picked, scores = self._sampler.sample(self._logits_of(hidden[last_of_row]), slots, positions, places, drafts)
        pairs = self._record_tokens(device_slots, picked.tokens, picked.logprobs)
        return Picks(download(pairs), pairs, list(self._sampler.logprob_specs(slots)), scores)

    def _record_tokens(self, slots: Tensor, token_ids: Tensor, logprobs: Tensor) -> Tensor:
        if self._tensor_group:
            # A sum in another order can tip a near tie, after which the ranks would compute different texts.
            self._tensor_group.follow_first(token_ids)
        self.last_tokens[slots] = token_ids
        return torch.stack([token_ids.double(), logprobs.double()], 1)
