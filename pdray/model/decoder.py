"""The forward pass of a model's blocks, on one rank."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.arithmetic import arithmetic_for
from pdray.model.batch import Batch
from pdray.model.config import RunnerConfig
from pdray.model.kernels.interface import Kernels, TokenPlacement
from pdray.model.kv_cache import KVCache
from pdray.model.layers.attention import AttentionLayer
from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.delta_net import DeltaNetLayer
from pdray.model.layers.experts import ExpertsLayer
from pdray.model.layers.mlp import MlpLayer
from pdray.model.ranks import RankGroup
from pdray.model.weight_buffer import WeightTensors
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.layers import Attention, DeltaNet, Experts, Layer, Mlp
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD

_Layer = Callable[[Tensor, ForwardPass], Tensor]
"""Returns what tensor-parallel ranks have yet to sum."""


class Decoder:
    """Owns no weights and no cache, so it is built anew, and quickly, whenever those are allocated."""

    def __init__(
        self,
        config: RunnerConfig,
        tensors: WeightTensors,
        cache: KVCache,
        kernels: Kernels,
        group: RankGroup | None,
    ) -> None:
        self._spec = spec = config.spec
        self._tensor_group = group if config.shard.tensor_ranks > 1 else None
        ranks = config.shard.tensor_ranks
        self._vocabularies = [Shard(rank, ranks).tensor_part(spec.vocab_size) for rank in range(ranks)]
        self._first_token = self._vocabularies[config.shard.tensor_rank].start
        self._cache = cache
        self._kernels = kernels
        self._embedding = tensors[EMBEDDING]
        self._blocks = list(self._build_blocks(LayerContext(config, tensors, kernels, arithmetic_for(config), group)))
        self._delta_nets = spec.layers(DeltaNet)
        self._has_unrotated_layers = not all(layer.rope for layer in spec.layers(Attention))
        self._final_norm = tensors["model.norm.weight"]
        self._head = tensors[LM_HEAD]
        self._has_float32_head = config.has_float32_head
        self._logits_dtype: torch.dtype = getattr(torch, config.logits_dtype)
        frequencies = torch.tensor(spec.rope_frequencies, dtype=torch.float32, device=cache.pool.device)
        self._signed_frequencies = torch.cat([-frequencies, frequencies])

    def forward(self, batch: Batch, most_tokens: int = 0, after_layer: Callable[[], None] | None = None) -> Tensor:
        """Caches the batch's keys, values, states and routes, and returns each token's final hidden state.

        A data-parallel rank whose batch is not the longest needs that one's length, `most_tokens`.
        """
        kernels, eps, offset = self._kernels, self._spec.rms_norm_eps, self._spec.norm_offset
        placement = self._place(batch)
        unrotated = _without_rotation(placement) if self._has_unrotated_layers else placement
        states = self._cache.states
        delta_rule = None if states is None else kernels.plan_delta_rule(batch, self._delta_nets[0], states)
        step = ForwardPass(placement, unrotated, kernels.plan_attention(batch, self._cache), delta_rule, most_tokens)

        hidden = self._embed(batch.token_ids)
        residual = torch.zeros_like(hidden)
        for block in self._blocks:
            for norm, layer in block:
                hidden, residual = kernels.add_rms_norm(hidden, residual, norm, eps, offset)
                hidden = self._summed(layer(hidden, step))
            if after_layer:
                after_layer()
        if step.routes:
            self._cache.store_routes(placement.pages, placement.offsets, torch.stack(step.routes, 1))
        return kernels.add_rms_norm(hidden, residual, self._final_norm, eps, offset)[0]

    def advance_states(self, batch: Batch, rows: Tensor) -> None:
        """Takes those rows of the last forward pass into the batch's states again. Only for a step with drafts."""
        assert self._cache.states is not None
        delta_rule = self._kernels.plan_delta_rule(batch, self._delta_nets[0], self._cache.states)
        for (_, mixer), _ in self._blocks:
            if isinstance(mixer, DeltaNetLayer):
                mixer.advance_states(delta_rule, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._has_float32_head:
            logits = self._kernels.linear_to_float32(hidden, self._head).to(self._logits_dtype)
        else:
            logits = self._kernels.linear(hidden, self._head, None)
        if self._tensor_group is None:
            return logits
        padded = F.pad(logits, (0, len(self._vocabularies[-1]) - logits.shape[1]))
        parts = torch.split(self._tensor_group.gather(padded), len(hidden))
        return torch.cat([part[:, : len(tokens)] for part, tokens in zip(parts, self._vocabularies, strict=True)], 1)

    def _build_blocks(self, context: LayerContext) -> Iterator[list[tuple[Tensor, _Layer]]]:
        """The layers of each block, with the weights of the norms before them."""
        kv_layers, delta_layers = enumerate(self._cache.layers), count()

        def build(block: str, spec: Layer) -> _Layer:
            match spec:
                case Attention():
                    return AttentionLayer(context, block, spec, *next(kv_layers))
                case DeltaNet():
                    return DeltaNetLayer(context, block, spec, next(delta_layers))
                case Mlp():
                    return MlpLayer(context, block, spec)
                case Experts():
                    return ExpertsLayer(context, block, spec)
            raise NotImplementedError(spec)

        for index, block in enumerate(self._spec.blocks):
            name = f"model.layers.{index}"
            yield [
                (context.tensors[f"{name}.input_layernorm.weight"], build(name, block.mixer)),
                (context.tensors[f"{name}.post_attention_layernorm.weight"], build(name, block.mlp)),
            ]

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._tensor_group is None:
            return F.embedding(token_ids, self._embedding)
        rows = token_ids - self._first_token
        held = rows.clamp(0, len(self._embedding) - 1)
        return self._summed(F.embedding(held, self._embedding).masked_fill_((rows != held)[:, None], 0))

    def _summed(self, partial: Tensor) -> Tensor:
        if self._tensor_group:
            self._tensor_group.sum(partial)
        return partial

    def _place(self, batch: Batch) -> TokenPlacement:
        angles = batch.positions[:, None, None] * self._signed_frequencies
        amplitude, dtype = self._spec.rope_amplitude, self._embedding.dtype
        return TokenPlacement(
            cos=(angles.cos() * amplitude).to(dtype),
            sin=(angles.sin() * amplitude).to(dtype),
            pages=self._cache.page_table[batch.slots, batch.positions // PAGE_TOKENS],
            offsets=batch.positions % PAGE_TOKENS,
        )


def _without_rotation(placement: TokenPlacement) -> TokenPlacement:
    return replace(placement, cos=torch.ones_like(placement.cos), sin=torch.zeros_like(placement.sin))
