"""The forward pass of the Llama, Qwen2, Qwen3 and Qwen3-MoE families, on one rank."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.config import RunnerConfig
from pdray.model.experts import Experts
from pdray.model.kernels.interface import HeadNorm, Kernels, TokenPlacement
from pdray.model.kv_cache import KVCache
from pdray.model.linear import linear
from pdray.model.ranks import RankGroup
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD


class _Layer:
    def __init__(
        self, config: RunnerConfig, tensors: Mapping[str, Tensor], index: int, group: RankGroup | None
    ) -> None:
        spec = config.spec

        def weight(module: str) -> Tensor:
            return tensors[f"model.layers.{index}.{module}.weight"]

        def projection(module: str) -> tuple[Tensor, Tensor | None]:
            return weight(module), tensors.get(f"model.layers.{index}.{module}.bias")

        def summed_projection(module: str) -> tuple[Tensor, Tensor | None]:
            """Its outputs are summed over the ranks, so only one adds the bias."""
            return (weight(module), None) if config.shard.tensor_rank else projection(module)

        self.attention_norm = weight("input_layernorm")
        self.qkv = projection("self_attn.qkv_proj")
        self.head_norm = None
        if spec.qk_norm:
            self.head_norm = HeadNorm(weight("self_attn.q_norm"), weight("self_attn.k_norm"), spec.rms_norm_eps)
        self.output = summed_projection("self_attn.o_proj")
        self.mlp_norm = weight("post_attention_layernorm")
        self.experts = None
        if index in spec.expert_layers:
            self.experts = Experts(config, tensors, f"model.layers.{index}.mlp", group)
        else:
            self.gate_up = projection("mlp.gate_up_proj")
            self.down = summed_projection("mlp.down_proj")


class Decoder:
    def __init__(
        self,
        config: RunnerConfig,
        tensors: Mapping[str, Tensor],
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
        self._layers = [_Layer(config, tensors, index, group) for index in range(spec.num_layers)]
        self._final_norm = tensors["model.norm.weight"]
        self._head = tensors[LM_HEAD]
        frequencies = torch.tensor(spec.rope_frequencies, dtype=torch.float32, device=cache.pool.device)
        self._signed_frequencies = torch.cat([-frequencies, frequencies])

    def forward(self, batch: Batch, most_tokens: int = 0, after_layer: Callable[[], None] | None = None) -> Tensor:
        """Caches the batch's keys, values and routes, and returns each token's final hidden state.

        A data-parallel rank whose batch is not the longest needs that one's length, `most_tokens`.
        """
        kernels, eps = self._kernels, self._spec.rms_norm_eps
        qkv_shape = (len(batch.token_ids), -1, self._spec.head_dim)
        placement = self._place(batch)
        attention = kernels.plan_attention(batch, self._cache)

        hidden = self._embed(batch.token_ids)
        residual = torch.zeros_like(hidden)
        routes = []
        for index, layer in enumerate(self._layers):
            hidden, residual = kernels.add_rms_norm(hidden, residual, layer.attention_norm, eps)
            qkv = linear(hidden, *layer.qkv).view(qkv_shape)
            queries = kernels.rotate_and_store(qkv, layer.head_norm, placement, self._cache.layers[index])
            hidden = self._summed(linear(attention(queries, index).flatten(1), *layer.output))
            hidden, residual = kernels.add_rms_norm(hidden, residual, layer.mlp_norm, eps)
            if layer.experts:
                hidden, expert_ids = layer.experts(hidden, most_tokens)
                routes.append(expert_ids)
            else:
                hidden = linear(kernels.silu_mul(linear(hidden, *layer.gate_up)), *layer.down)
            hidden = self._summed(hidden)
            if after_layer:
                after_layer()
        if routes:
            self._cache.store_routes(placement.pages, placement.offsets, torch.stack(routes, 1))
        return kernels.add_rms_norm(hidden, residual, self._final_norm, eps)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self._head)
        if self._tensor_group is None:
            return logits
        padded = F.pad(logits, (0, len(self._vocabularies[-1]) - logits.shape[1]))
        parts = torch.split(self._tensor_group.gather(padded), len(hidden))
        return torch.cat([part[:, : len(tokens)] for part, tokens in zip(parts, self._vocabularies, strict=True)], 1)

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
