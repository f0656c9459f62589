"""Matrix products: on a CPU, by our own kernel where that is fastest, or else on weights packed for oneDNN."""

import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pdray.model.fp8 import Fp8Matrix, Matrix
from pdray.model.kernels import native_fp8
from pdray.model.kernels.native_library import tables

_EXPANDED_AT_ONCE = 1 << 20  # values of a narrow matrix, so that a CPU still has them in its cache for the product
_TILE_ROWS = 64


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


def linear(inputs: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """`inputs` is [token, size], and `weight` is [feature, size]."""
    outputs: Tensor
    if isinstance(weight, Fp8Matrix):
        outputs = (_fp8_on_cpu if inputs.is_cpu else _fp8_on_gpu)(inputs, weight, bias)
    elif weight.is_mkldnn:
        outputs = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    elif weight.is_cpu and (product := _native_product(weight.dtype)):
        outputs = run_native(product, inputs, weight, bias, inputs.dtype)
    else:
        outputs = F.linear(inputs, weight, bias)
    return outputs


def linear_to_float32(inputs: Tensor, weight: Tensor) -> Tensor:
    """The sums as they were added up, unrounded. `weight` must not be packed, as that product always rounds."""
    if weight.dtype == torch.float32:
        return linear(inputs, weight)
    if not weight.is_cpu:
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)  # which torch lacks on a CPU
    if tables():
        return run_native(tables()[weight.dtype].linear_to_float32, inputs, weight, None, torch.float32)
    wide = inputs.float()
    return torch.cat([F.linear(wide, rows.float()) for rows in torch.split(weight, _rows_to_expand(weight))], 1)


def run_native(
    product: Callable[..., None], inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (tokens, size), features = inputs.shape, weight.shape[0]
    if size != weight.shape[1] or inputs.dtype != weight.dtype:
        raise ValueError(f"cannot multiply {inputs.dtype} {inputs.shape} by {weight.dtype} {weight.shape}")
    inputs, weight, outputs = inputs.contiguous(), weight.contiguous(), inputs.new_empty(tokens, features, dtype=dtype)
    bias_address = None if bias is None else bias.data_ptr()
    product(inputs.data_ptr(), weight.data_ptr(), bias_address, outputs.data_ptr(), tokens, features, size)
    return outputs


def _rows_to_expand(weight: Matrix) -> int:
    return max(1, _EXPANDED_AT_ONCE // weight.shape[1] // _TILE_ROWS) * _TILE_ROWS


def _fp8_on_cpu(inputs: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> Tensor:
    if tables() and len(inputs) <= native_fp8.MOST_TOKENS:
        return native_fp8.linear(inputs, weight, bias)
    dequantize = native_fp8.dequantize if tables() else Fp8Matrix.dequantize
    return by_expanded_rows(lambda rows, own: linear(inputs, dequantize(rows, inputs.dtype), own), weight, bias)


def by_expanded_rows(
    product: Callable[[Fp8Matrix, Tensor | None], Tensor], weight: Fp8Matrix, bias: Tensor | None
) -> Tensor:
    """Joins the products with a few of the matrix's rows at a time, each with its part of the bias."""
    outputs, step = [], _rows_to_expand(weight)
    for first in range(0, len(weight), step):
        outputs.append(product(weight.rows(first, step), None if bias is None else bias[first : first + step]))
    return torch.cat(outputs, 1)


def _fp8_on_gpu(inputs: Tensor, weight: Fp8Matrix, bias: Tensor | None) -> Tensor:
    from pdray.model.kernels import triton_fp8  # torch for CPUs comes without Triton

    if len(inputs) <= triton_fp8.MOST_TOKENS:
        return triton_fp8.linear(inputs, weight, bias)
    return F.linear(inputs, triton_fp8.dequantize(weight, inputs.dtype), bias)


def _native_product(dtype: torch.dtype) -> Callable[..., None] | None:
    table = tables().get(dtype)
    return (table.linear or None) if table else None
