"""The calls to CUDA's driver that UCX needs made for it, and that torch does not offer."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

_HANDLE_BYTES = 64
_ENABLE_PEER_ACCESS = 1


class CudaError(RuntimeError):
    """The driver refused a call."""


class _IpcHandle(ctypes.Structure):
    _fields_ = [("opaque", ctypes.c_ubyte * _HANDLE_BYTES)]


class DeviceBytes:
    """GPU memory from outside torch's allocator, which `torch.as_tensor` can wrap. It is freed with its last user."""

    def __init__(self, gpu: int, num_bytes: int) -> None:
        address = ctypes.c_uint64()
        with context_of(gpu):
            _call("cuMemAlloc_v2", ctypes.pointer(address), ctypes.c_size_t(num_bytes))
        weakref.finalize(self, _undo, gpu, "cuMemFree_v2", address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


@contextlib.contextmanager
def context_of(gpu: int) -> Iterator[None]:
    """Makes torch's context on that GPU current in this thread."""
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.pointer(ctypes.c_void_p()))


def ipc_handle(gpu: int, address: int) -> bytes:
    """Of the allocation that holds this address. Empty if other processes cannot map it."""
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _IpcHandle()
    try:
        with context_of(gpu):
            _call("cuMemGetAddressRange_v2", ctypes.pointer(base), ctypes.pointer(size), ctypes.c_uint64(address))
            _call("cuIpcGetMemHandle", ctypes.pointer(handle), base)
    except CudaError:
        return b""
    return bytes(handle)


@contextlib.contextmanager
def mapped(gpu: int, handle: bytes) -> Iterator[None]:
    """Holds another process's allocation open. The driver counts openings, so further ones find it mapped."""
    address = ctypes.c_uint64()
    with contextlib.ExitStack() as stack:
        # Where this GPU cannot reach that one, UCX cannot either, and it takes another way.
        with contextlib.suppress(CudaError), context_of(gpu):
            opaque = _IpcHandle.from_buffer_copy(handle)
            _call("cuIpcOpenMemHandle_v2", ctypes.pointer(address), opaque, ctypes.c_uint(_ENABLE_PEER_ACCESS))
            stack.callback(_undo, gpu, "cuIpcCloseMemHandle", address)
        yield


def _undo(gpu: int, function: str, address: ctypes.c_uint64) -> None:
    with contextlib.suppress(CudaError), context_of(gpu):
        _call(function, address)


@functools.cache
def _primary_context(gpu: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", ctypes.c_uint(0))
    _call("cuDeviceGet", ctypes.pointer(device), ctypes.c_int(gpu))
    _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
    return context


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise CudaError(f"{function} failed with CUDA error {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
