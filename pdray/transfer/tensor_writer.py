"""Writes tensors into other processes' staging buffers."""

import os
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import DTYPE_BYTES, DType
from pdray.transfer.addressing import Blocks, memory_of
from pdray.transfer.agent import Agent, TransferError

_BUFFER_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_WRITE_TIMEOUT = 30.0


class TensorWriter:
    """Casts through one small registered buffer, so the caller's memory is never registered or read remotely."""

    def __init__(self, dtype: DType, *, loopback: bool) -> None:
        self._dtype = dtype
        self._agent = Agent(f"writer.{uuid.uuid4().hex}", loopback=loopback)
        self._buffers: dict[torch.device, Tensor] = {}
        self._peers: dict[str, Endpoint] = {}

    def write(self, tensors: Iterable[tuple[int, Tensor]], peers: list[Endpoint]) -> None:
        """Writes each tensor at its offset, counted in elements, in every peer."""
        self._keep_only(peers)
        try:
            with ThreadPoolExecutor(min(len(peers), 16)) as threads:
                self._write_all(tensors, threads)
        except TransferError:
            self._keep_only([])
            raise

    def _write_all(self, tensors: Iterable[tuple[int, Tensor]], threads: ThreadPoolExecutor) -> None:
        buffer, filled, blocks = torch.empty(0), 0, list[tuple[int, int, int]]()
        for offset, tensor in tensors:
            values = tensor.detach().reshape(-1)
            while len(values):
                if filled == len(buffer) or buffer.device != values.device:
                    self._flush(buffer, blocks, threads)
                    buffer, filled, blocks = self._buffer_on(values.device), 0, []
                count = min(len(values), len(buffer) - filled)
                buffer[filled : filled + count].copy_(values[:count])
                blocks.append((filled, offset, count))
                values, filled, offset = values[count:], filled + count, offset + count
        self._flush(buffer, blocks, threads)

    def _flush(self, buffer: Tensor, blocks: list[tuple[int, int, int]], threads: ThreadPoolExecutor) -> None:
        if not blocks:
            return
        if buffer.is_cuda:
            torch.cuda.current_stream(buffer.device).synchronize()
        in_bytes: Blocks = np.array(blocks, dtype=np.uint64) * np.uint64(DTYPE_BYTES[self._dtype])
        source, deadline = memory_of(buffer), time.monotonic() + _WRITE_TIMEOUT

        writes = {
            name: threads.submit(self._agent.write, source, peer, in_bytes, lambda: time.monotonic() > deadline)
            for name, peer in self._peers.items()
        }
        errors = {name: error for name, write in writes.items() if (error := write.exception())}
        if errors:
            raise TransferError(str(next(iter(errors.values()))), unfinished=list(errors))

    def _keep_only(self, peers: list[Endpoint]) -> None:
        for name in self._peers.keys() - {peer.agent for peer in peers}:
            self._agent.disconnect(self._peers.pop(name))
        for peer in peers:
            if peer.agent not in self._peers:
                self._agent.connect(peer)
                self._peers[peer.agent] = peer

    def _buffer_on(self, device: torch.device) -> Tensor:
        if device not in self._buffers:
            numel = _BUFFER_BYTES[device.type] // DTYPE_BYTES[self._dtype]
            allocate = _allocate_shareable if device.type == "cuda" else torch.empty
            with torch.inference_mode(False):  # the next call may come from outside that mode
                self._buffers[device] = allocate(numel, dtype=getattr(torch, self._dtype), device=device)
            self._agent.register(memory_of(self._buffers[device]))
        return self._buffers[device]


def _allocate_shareable(numel: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Trainers often turn on expandable segments, from which UCX silently writes hundreds of times slower."""
    theirs = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments:True" not in theirs:
        return torch.empty(numel, dtype=dtype, device=device)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        # Blocks are cached by stream, so a new stream cannot be handed an expandable one.
        with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
            return torch.empty(numel, dtype=dtype, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(theirs)
