"""Matrix products: on a CPU, by our own kernel where that is fastest, or else on weights packed for oneDNN."""

import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.kernels.native_library import tables


def limit_kernel_caches() -> None:
    """Takes effect only before the process's first product.

    oneDNN and torch each keep 1,024 kernels, one for each shape. As the number of tokens in a step varies,
    those grow to 600 MB, whereas building one again takes a millisecond.
    """
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, "200")


def can_pack(dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    # The packed product adds up each row in one chain, whose rounding shows in float32 logprobs.
    if dtype == torch.float32 or _native_product(dtype):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight)
    return packed


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs` is [token, size], and `weight` is [feature, size]."""
    outputs: Tensor
    if weight.is_mkldnn:
        outputs = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    elif weight.is_cpu and (product := _native_product(weight.dtype)):
        (tokens, size), features = inputs.shape, weight.shape[0]
        if size != weight.shape[1] or inputs.dtype != weight.dtype:
            raise ValueError(f"cannot multiply {inputs.dtype} {inputs.shape} by {weight.dtype} {weight.shape}")
        inputs, weight, outputs = inputs.contiguous(), weight.contiguous(), inputs.new_empty(tokens, features)
        bias_address = None if bias is None else bias.data_ptr()
        product(inputs.data_ptr(), weight.data_ptr(), bias_address, outputs.data_ptr(), tokens, features, size)
    else:
        outputs = F.linear(inputs, weight, bias)
    return outputs


def _native_product(dtype: torch.dtype) -> Callable[..., None] | None:
    table = tables().get(dtype)
    return (table.linear or None) if table else None
