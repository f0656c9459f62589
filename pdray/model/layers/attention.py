"""Attention over the paged KV cache."""

from torch import Tensor

from pdray.model.kernels.interface import HeadNorm
from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.projection import Projection
from pdray.protocol.layers import Attention


class AttentionLayer:
    def __init__(self, context: LayerContext, block: str, spec: Attention, index: int, layer_kv: Tensor) -> None:
        """`index` counts only the layers with attention."""
        module, model = f"{block}.self_attn", context.config.spec
        self._spec, self._index, self._layer_kv = spec, index, layer_kv
        self._rotate_and_store, self._sigmoid = context.kernels.rotate_and_store, context.arithmetic.sigmoid_
        self._qkv = Projection(context, f"{module}.qkv_proj")
        self._gate = Projection(context, f"{module}.gate_proj") if spec.gated else None
        self._output = Projection(context, f"{module}.o_proj", summed=True)
        self._norm = None
        if spec.qk_norm:
            query_weight, key_weight = (context.tensors[f"{module}.{part}_norm.weight"] for part in "qk")
            self._norm = HeadNorm(query_weight, key_weight, model.rms_norm_eps, model.norm_offset)

    def __call__(self, hidden: Tensor, step: ForwardPass) -> Tensor:
        qkv = self._qkv(hidden).view(len(hidden), -1, self._spec.head_dim)
        placement = step.rotated if self._spec.rope else step.unrotated
        queries = self._rotate_and_store(qkv, self._norm, placement, self._layer_kv)
        outputs = step.attention(queries, self._index).flatten(1)
        return self._output(outputs.mul_(self._sigmoid(self._gate(hidden))) if self._gate else outputs)
