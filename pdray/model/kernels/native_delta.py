"""The gated delta rule in C++, which takes a prompt token by token while the state stays in the cache."""

import torch
from torch import Tensor

from pdray.model.batch import Batch
from pdray.model.kernels.interface import DeltaWeights
from pdray.model.kernels.native_library import Library, tables
from pdray.model.kernels.native_ops import addresses
from pdray.model.kernels.torch_delta import run_bounds
from pdray.protocol.layers import DeltaNet


class NativeDeltaRule:
    def __init__(self, batch: Batch, spec: DeltaNet, pool: Tensor, library: Library = tables) -> None:
        assert batch.states is not None
        self._tables = library()
        bounds, heads = run_bounds(batch), pool.shape[1]
        self._output_size = heads * spec.group_size * spec.value_dim
        self._tensors = bounds.contiguous(), batch.positions.contiguous(), batch.states.contiguous(), pool
        sizes = len(bounds) - 1, heads, pool.shape[2], spec.group_size, spec.key_dim, spec.value_dim, spec.conv_width
        self._step = torch.tensor([*addresses(*self._tensors), *sizes])  # `DeltaStep` in delta.h

    def __call__(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, layer: int) -> Tensor:
        outputs = qkvz.new_empty(len(qkvz), self._output_size)
        tensors = qkvz, ba, weights.taps, weights.log_rates, weights.dt_bias, weights.norm, outputs
        self._tables[qkvz.dtype].delta_rule(*addresses(self._step, *tensors), layer, weights.eps)
        return outputs
