"""Chooses how a device runs the decoder."""

from dataclasses import dataclass

from pdray.model.graphs import Capture, CudaCapture
from pdray.model.kernels import (
    native_attention,
    native_delta,
    native_library,
    native_ops,
    torch_attention,
    torch_delta,
    torch_ops,
)
from pdray.model.kernels.interface import Kernels
from pdray.protocol.geometry import Device


@dataclass(frozen=True)
class Backend:
    kernels: Kernels
    capture: Capture | None


def backend_for(device: Device) -> Backend:
    if device == "cuda":
        return Backend(triton_kernels(), CudaCapture())
    return Backend(native_kernels() if native_library.tables() else torch_kernels(), None)


def native_kernels() -> Kernels:
    return Kernels(
        native_ops.add_rms_norm,
        native_ops.rotate_and_store,
        native_ops.silu_mul,
        native_attention.NativeAttention,
        native_delta.NativeDeltaRule,
    )


def torch_kernels() -> Kernels:
    return Kernels(
        torch_ops.add_rms_norm,
        torch_ops.rotate_and_store,
        torch_ops.silu_mul,
        torch_attention.TorchAttention,
        torch_delta.TorchDeltaRule,
    )


def triton_kernels() -> Kernels:
    from pdray.model.kernels import triton_attention, triton_delta, triton_ops  # torch for CPUs comes without Triton

    return Kernels(
        triton_ops.add_rms_norm,
        triton_ops.rotate_and_store,
        triton_ops.silu_mul,
        triton_attention.TritonAttention,
        triton_delta.TritonDeltaRule,
    )
