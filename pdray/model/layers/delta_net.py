"""Linear attention by the gated delta rule."""

import torch
from torch import Tensor

from pdray.model.kernels.interface import DeltaKernel, DeltaWeights
from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.projection import Projection
from pdray.protocol.layers import DeltaNet


class DeltaNetLayer:
    def __init__(self, context: LayerContext, block: str, spec: DeltaNet, index: int) -> None:
        """`index` counts only the delta layers."""
        module = f"{block}.linear_attn"
        self._index = index
        self._qkvz = Projection(context, f"{module}.in_proj_qkvz")
        self._ba = Projection(context, f"{module}.in_proj_ba")
        self._output = Projection(context, f"{module}.out_proj", summed=True)
        self._weights = DeltaWeights(
            taps=context.tensors[f"{module}.conv1d.weight"],
            log_rates=context.tensors[f"{module}.A_log"],
            dt_bias=context.tensors[f"{module}.dt_bias"],
            norm=context.tensors[f"{module}.norm.weight"],
            eps=context.config.spec.rms_norm_eps,
        )
        config = context.config
        self._latest_inputs = [  # of a step's first rows, at addresses that a graph can hold
            torch.empty(
                rows, size // config.shard.tensor_ranks, dtype=getattr(torch, config.dtype), device=config.device
            )
            for size in spec.input_sizes
            if (rows := config.draft_limits.rows)
        ]

    def __call__(self, hidden: Tensor, step: ForwardPass) -> Tensor:
        assert step.delta_rule
        qkvz, ba = self._qkvz(hidden), self._ba(hidden)
        for kept, inputs in zip(self._latest_inputs, (qkvz, ba), strict=False):
            kept[: len(inputs)].copy_(inputs[: len(kept)])
        return self._output(step.delta_rule(qkvz, ba, self._weights, self._index))

    def advance_states(self, delta_rule: DeltaKernel, rows: Tensor) -> None:
        qkvz, ba = self._latest_inputs
        delta_rule(qkvz[rows], ba[rows], self._weights, self._index)
