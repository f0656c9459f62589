"""The forward pass of the Llama, Qwen2 and Qwen3 families."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.interface import HeadNorm, Kernels, Placement
from pdray.model.kv_cache import KVCache
from pdray.model.linear import linear
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD


class _Layer:
    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], index: int) -> None:
        def weight(module: str) -> Tensor:
            return tensors[f"model.layers.{index}.{module}.weight"]

        def projection(module: str) -> tuple[Tensor, Tensor | None]:
            return weight(module), tensors.get(f"model.layers.{index}.{module}.bias")

        self.attention_norm = weight("input_layernorm")
        self.qkv = projection("self_attn.qkv_proj")
        self.head_norm = None
        if spec.qk_norm:
            self.head_norm = HeadNorm(weight("self_attn.q_norm"), weight("self_attn.k_norm"), spec.rms_norm_eps)
        self.output = projection("self_attn.o_proj")
        self.mlp_norm = weight("post_attention_layernorm")
        self.gate_up = projection("mlp.gate_up_proj")
        self.down = projection("mlp.down_proj")


class Decoder:
    def __init__(self, spec: ModelSpec, tensors: Mapping[str, Tensor], cache: KVCache, kernels: Kernels) -> None:
        self._spec = spec
        self._cache = cache
        self._kernels = kernels
        self._embedding = tensors[EMBEDDING]
        self._layers = [_Layer(spec, tensors, index) for index in range(spec.num_layers)]
        self._final_norm = tensors["model.norm.weight"]
        self._head = tensors[LM_HEAD]
        frequencies = torch.tensor(spec.rope_frequencies, dtype=torch.float32, device=cache.pool.device)
        self._signed_frequencies = torch.cat([-frequencies, frequencies])

    def forward(self, batch: Batch) -> Tensor:
        """Caches the batch's keys and values, and returns each token's final hidden state."""
        kernels, eps = self._kernels, self._spec.rms_norm_eps
        qkv_shape = (len(batch.token_ids), -1, self._spec.head_dim)
        placement = self._place(batch)
        attention = kernels.plan_attention(batch, self._cache)

        hidden = F.embedding(batch.token_ids, self._embedding)
        residual = torch.zeros_like(hidden)
        for index, layer in enumerate(self._layers):
            hidden, residual = kernels.add_rms_norm(hidden, residual, layer.attention_norm, eps)
            qkv = linear(hidden, *layer.qkv).view(qkv_shape)
            queries = kernels.rotate_and_store(qkv, layer.head_norm, placement, self._cache.layers[index])
            hidden = linear(attention(queries, index).flatten(1), *layer.output)
            hidden, residual = kernels.add_rms_norm(hidden, residual, layer.mlp_norm, eps)
            hidden = linear(kernels.silu_mul(linear(hidden, *layer.gate_up)), *layer.down)
        return kernels.add_rms_norm(hidden, residual, self._final_norm, eps)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._head)

    def _place(self, batch: Batch) -> Placement:
        angles = batch.positions[:, None, None] * self._signed_frequencies
        amplitude, dtype = self._spec.rope_amplitude, self._embedding.dtype
        return Placement(
            cos=(angles.cos() * amplitude).to(dtype),
            sin=(angles.sin() * amplitude).to(dtype),
            pages=self._cache.page_table[batch.slots, batch.positions // PAGE_TOKENS],
            offsets=batch.positions % PAGE_TOKENS,
        )
