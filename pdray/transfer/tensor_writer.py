"""Writes tensors into other processes' staging buffers."""

import functools
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import DTYPE_BYTES, DType
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import WeightLayout, Window
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import Agent, TransferError

_BUFFER_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_WRITE_TIMEOUT = 30.0

_Block = tuple[int, int, int]  # source, destination and length, in elements
Patch = tuple[str, Window, Tensor]
"""A tensor's name, a window of it, and that window's values as a matrix."""


class TensorWriter:
    """Casts through one small registered buffer, so the caller's memory is never registered or read remotely."""

    def __init__(self, spec: ModelSpec, dtype: DType, *, loopback: bool) -> None:
        self._layout_of = functools.cache(functools.partial(WeightLayout, spec))
        self._dtype = dtype
        self._agent = Agent(f"writer.{uuid.uuid4().hex}", loopback=loopback)
        self._buffers: dict[torch.device, Tensor] = {}
        self._peers: dict[str, Endpoint] = {}

    def write(self, patches: Iterable[Patch], nodes: list[Endpoint]) -> None:
        """Gives every rank of every node what it holds of each patch."""
        self._keep_only([rank for node in nodes for rank in node.ranks])
        try:
            with ThreadPoolExecutor(min(len(self._peers), 16)) as threads:
                self._write_all(patches, threads)
        except TransferError:
            self._keep_only([])
            raise

    def _write_all(self, patches: Iterable[Patch], threads: ThreadPoolExecutor) -> None:
        buffer, filled, blocks = torch.empty(0), 0, defaultdict[Shard, list[_Block]](list)
        for values, targets in self._pieces(patches):
            done, (height, width) = 0, values.shape
            while done < height:
                if filled + width > len(buffer) or buffer.device != values.device:
                    self._flush(buffer, blocks, threads)
                    buffer, filled, blocks = self._buffer_on(values.device), 0, defaultdict(list)
                rows = min(height - done, (len(buffer) - filled) // width)
                buffer[filled : filled + rows * width].view(rows, width).copy_(values[done : done + rows])
                for shard, offset, stride in targets:
                    blocks[shard] += _blocks(filled, offset + done * stride, rows, width, stride)
                filled, done = filled + rows * width, done + rows
        self._flush(buffer, blocks, threads)

    def _pieces(self, patches: Iterable[Patch]) -> Iterator[tuple[Tensor, list[tuple[Shard, int, int]]]]:
        """Each distinct part that ranks want, with their shards, and its offset and row stride in their buffers."""
        layouts = [self._layout_of(shard) for shard in {peer.shard for peer in self._peers.values()}]
        for name, window, values in patches:
            targets = defaultdict(list)
            for layout in layouts:
                if (entry := layout.entries.get(name)) and all(shared := window.overlap(entry.window)):
                    (rows, columns), stride = shared.within(entry.window), len(entry.window.columns)
                    targets[shared].append((layout.shard, entry.offset + rows.start * stride + columns.start, stride))
            for shared, places in targets.items():
                yield values[shared.within(window)], places

    def _flush(self, buffer: Tensor, blocks: dict[Shard, list[_Block]], threads: ThreadPoolExecutor) -> None:
        if not blocks:
            return
        if buffer.is_cuda:
            torch.cuda.current_stream(buffer.device).synchronize()
        itemsize = np.uint64(DTYPE_BYTES[self._dtype])
        in_bytes = {shard: np.array(own, dtype=np.uint64) * itemsize for shard, own in blocks.items()}
        source, deadline = memory_of(buffer), time.monotonic() + _WRITE_TIMEOUT

        writes = {
            name: threads.submit(
                self._agent.write, source, peer, in_bytes[peer.shard], lambda: time.monotonic() > deadline
            )
            for name, peer in self._peers.items()
            if peer.shard in in_bytes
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


def _blocks(source: int, destination: int, rows: int, width: int, stride: int) -> list[_Block]:
    if width == stride:
        return [(source, destination, rows * width)]
    return [(source + row * width, destination + row * stride, width) for row in range(rows)]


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
