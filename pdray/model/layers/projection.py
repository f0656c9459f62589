"""A linear layer."""

from torch import Tensor

from pdray.model.layers.context import LayerContext


class Projection:
    def __init__(self, context: LayerContext, module: str, *, summed: bool = False) -> None:
        """If its outputs will be `summed` over the ranks, only one of them adds the bias."""
        self._linear = context.kernels.linear
        self._weight = context.tensors.matrix(f"{module}.weight")
        self._bias = None if summed and context.config.shard.tensor_rank else context.tensors.get(f"{module}.bias")

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs, self._weight, self._bias)
