"""Linear attention by the gated delta rule."""

from torch import Tensor

from pdray.model.kernels.interface import DeltaWeights
from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.projection import Projection


class DeltaNetLayer:
    def __init__(self, context: LayerContext, block: str, index: int) -> None:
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

    def __call__(self, hidden: Tensor, step: ForwardPass) -> Tensor:
        assert step.delta_rule
        return self._output(step.delta_rule(self._qkvz(hidden), self._ba(hidden), self._weights, self._index))
