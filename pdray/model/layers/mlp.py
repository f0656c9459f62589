"""A gated MLP."""

from torch import Tensor

from pdray.model.layers.context import ForwardPass, LayerContext
from pdray.model.layers.projection import Projection
from pdray.protocol.layers import Mlp


class MlpLayer:
    def __init__(self, context: LayerContext, block: str, spec: Mlp) -> None:
        self._silu_mul = context.kernels.silu_mul
        self._gate_up = Projection(context, f"{block}.{spec.name}.gate_up_proj")
        self._down = Projection(context, f"{block}.{spec.name}.down_proj", summed=True)

    def __call__(self, hidden: Tensor, step: ForwardPass) -> Tensor:
        return self._down(self._silu_mul(self._gate_up(hidden)))
