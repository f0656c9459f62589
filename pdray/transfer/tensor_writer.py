"""Writes tensors into other processes' staging buffers."""

import contextlib
import ctypes
import functools
import itertools
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor

from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import DType
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import WeightLayout, Window
from pdray.transfer.addressing import Blocks, Memory, memory_of
from pdray.transfer.agent import Agent, TransferError, this_machine
from pdray.transfer.cuda import CudaError, DeviceBytes

logger = logging.getLogger(__name__)

_BUFFER_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_STALL_SECONDS = 30.0  # in which nothing lands in a peer
_ONE_THREAD_NUMEL = 32768  # torch copies up to this many values on the caller's thread
_HOST = torch.device("cpu")

_Block = tuple[int, int, int]  # source, destination and length, in bytes
_Target = tuple[Shard, int, int]  # who wants a piece, with its offset and row stride in their buffers, in bytes
_Piece = tuple[Tensor, torch.dtype, list[_Target]]  # values, and the type that they are sent in
Patch = tuple[str, Window, Tensor]
"""A tensor's name, a window of it, and that window's values as a matrix."""


class _Load:
    """What one buffer holds, for the peers that are written to from it. One half is filled as the other is sent."""

    def __init__(self, buffer: Tensor, peers: list[Endpoint]) -> None:
        self.buffer, self.peers, self.shards = buffer, peers, {peer.shard for peer in peers}
        self.filled, self.end = 0, len(buffer) // 2
        self.blocks = defaultdict[Shard, list[_Block]](list)
        self.writes: list[Future[None]] = []  # from the other half

    def switch_halves(self) -> None:
        middle = len(self.buffer) // 2
        self.filled, self.end = (middle, len(self.buffer)) if self.end == middle else (0, middle)
        self.blocks.clear()

    def finish_writes(self) -> None:
        wait(self.writes)
        for write in self.writes:
            write.result()


class TensorWriter:
    """Casts through small registered buffers, so the caller's memory is never registered or read remotely."""

    def __init__(self, spec: ModelSpec, dtype: DType, *, loopback: bool) -> None:
        self._layout_of = functools.cache(functools.partial(WeightLayout, spec))
        self._dtype, self._loopback = dtype, loopback
        self._agent = Agent(f"writer.{uuid.uuid4().hex}", loopback=loopback, writes=True)
        self._buffers: dict[torch.device, Tensor] = {}
        self._peers: dict[str, Endpoint] = {}
        self.unreached: dict[str, TransferError] = {}  # by agent, in the last write. Bytes may yet land in them

    def write(self, patches: Iterable[Patch], nodes: list[Endpoint]) -> None:
        """Gives every rank of every node what it holds of each patch, except for those that become `unreached`."""
        self.unreached = {}
        peers = [rank for node in nodes for rank in node.ranks]
        if self._loopback and any(peer.machine != this_machine() for peer in peers):
            raise TransferError(
                "the engine was launched on another host, and listens only on its loopback; "
                "start Ray with `ray start`, or launch once all hosts have joined"
            )
        self._keep_only(peers)
        try:
            with ThreadPoolExecutor(min(len(peers), 16)) as threads:
                self._write_all(patches, peers, threads)
        finally:
            self._keep_only([peer for peer in peers if peer.agent not in self.unreached])

    @property
    def has_gpu_peers(self) -> bool:
        return any(peer.device == "cuda" for peer in self._peers.values())

    def disconnect_gpus(self) -> None:
        self._keep_only([peer for peer in self._peers.values() if peer.device != "cuda"])

    def close(self) -> None:
        """Frees the agent and the buffers. No write may be under way, or follow."""
        self._keep_only([])
        self._agent.close()
        self._buffers.clear()

    def _write_all(self, patches: Iterable[Patch], peers: list[Endpoint], threads: ThreadPoolExecutor) -> None:
        for source, pieces in itertools.groupby(self._pieces(patches, peers), lambda piece: piece[0].device):
            with contextlib.ExitStack() as mappings:  # only for now: a peer that dies must get its memory back
                loads = self._route(source, peers, mappings)
                for load in loads:
                    mappings.callback(load.finish_writes)
                for values, dtype, targets in pieces:
                    for load in loads:
                        own = [target for target in targets if target[0] in load.shards]
                        self._add(load, (values, dtype, own), threads)
                for load in loads:
                    self._flush(load, threads)

    def _pieces(self, patches: Iterable[Patch], peers: list[Endpoint]) -> Iterator[_Piece]:
        """Each distinct part that ranks want."""
        layouts = [self._layout_of(shard) for shard in {peer.shard for peer in peers}]
        regions = [layout.region_starts(self._dtype) for layout in layouts]
        for name, window, values in patches:
            targets, dtype = defaultdict(list), getattr(torch, layouts[0].dtypes.get(name, self._dtype))
            for layout, starts in zip(layouts, regions, strict=True):
                if (entry := layout.entries.get(name)) and all(shared := window.overlap(entry.window)):
                    (rows, columns), stride = shared.within(entry.window), len(entry.window.columns)
                    offset = starts[entry.dtype] + (entry.offset + rows.start * stride + columns.start) * dtype.itemsize
                    targets[shared].append((layout.shard, offset, stride * dtype.itemsize))
            for shared, places in targets.items():
                yield values[shared.within(window)], dtype, places

    def _route(self, source: torch.device, peers: list[Endpoint], mappings: contextlib.ExitStack) -> list[_Load]:
        through: dict[int, tuple[Tensor, list[Endpoint]]] = {}
        for peer in peers:
            buffer = self._buffer_on(buffer_device(source, peer, self._agent.is_near(peer)))
            try:
                if peer.agent not in self._peers:
                    self._agent.connect(peer)
                    self._peers[peer.agent] = peer
                mappings.enter_context(self._agent.keep_mapped(memory_of(buffer), peer))
                through.setdefault(buffer.data_ptr(), (buffer, []))[1].append(peer)
            except TransferError as error:
                self.unreached[peer.agent] = error
        return [_Load(buffer, own) for buffer, own in through.values()]

    def _add(self, load: _Load, piece: _Piece, threads: ThreadPoolExecutor) -> None:
        values, dtype, targets = piece
        done, height, width = 0, len(values), values.shape[1] * dtype.itemsize
        while targets and done < height:
            load.filled += -load.filled % dtype.itemsize
            if load.filled + width > load.end:
                self._flush(load, threads)
                load.filled += -load.filled % dtype.itemsize
            rows = min(height - done, (load.end - load.filled) // width)
            _fill(load.buffer[load.filled : load.filled + rows * width], values[done : done + rows], dtype)
            for shard, offset, stride in targets:
                load.blocks[shard] += _blocks(load.filled, offset + done * stride, rows, width, stride)
            load.filled, done = load.filled + rows * width, done + rows

    def _flush(self, load: _Load, threads: ThreadPoolExecutor) -> None:
        if load.buffer.is_cuda:
            torch.cuda.current_stream(load.buffer.device).synchronize()
        blocks = {shard: np.array(own, dtype=np.uint64) for shard, own in load.blocks.items()}
        load.finish_writes()
        peers = [peer for peer in load.peers if peer.shard in blocks and peer.agent not in self.unreached]
        # UCX makes copies within the host one at a time, and a second thread would only spin on its lock.
        local = [peer for peer in peers if peer.device == "cpu" and self._agent.is_near(peer)]
        groups = filter(None, [local, *([peer] for peer in peers if peer not in local)])
        load.writes = [threads.submit(self._send, memory_of(load.buffer), group, blocks) for group in groups]
        load.switch_halves()

    def _send(self, source: Memory, peers: list[Endpoint], blocks: dict[Shard, Blocks]) -> None:
        moved_at = 0.0

        def on_progress() -> None:
            nonlocal moved_at
            moved_at = time.monotonic()

        def has_stalled() -> bool:
            return time.monotonic() - moved_at > _STALL_SECONDS

        for peer in peers:
            on_progress()
            try:
                self._agent.write(source, peer, blocks[peer.shard], has_stalled, on_progress)
            except TransferError as error:
                self.unreached[peer.agent] = error

    def _keep_only(self, peers: list[Endpoint]) -> None:
        for name in self._peers.keys() - {peer.agent for peer in peers}:
            self._agent.disconnect(self._peers.pop(name))

    def _buffer_on(self, device: torch.device) -> Tensor:
        if device not in self._buffers:
            try:
                with torch.inference_mode(False):  # the next call may come from outside that mode
                    buffer = _allocate(device)
            except CudaError as error:
                _warn_once(f"{device} has no room for a buffer, so weights go slowly, by the host: {error}")
                return self._buffer_on(_HOST)
            self._agent.register(memory_of(buffer))
            self._buffers[device] = buffer
        return self._buffers[device]


def buffer_device(source: torch.device, peer: Endpoint, is_near: bool) -> torch.device:
    """Within a machine UCX is fast only between two buffers of one kind. Otherwise it silently uses TCP."""
    if peer.device == "cpu":
        return _HOST
    if source.type == "cuda" or not is_near:
        return source
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    _warn_once("this process sees no GPU, so its weights reach this machine's GPUs slowly; give it one")
    return _HOST


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _fill(room: Tensor, values: Tensor, dtype: torch.dtype) -> None:
    """torch's threads spin after a large copy, on the cores that the write needs, so libc makes those that it can."""
    is_plain = type(values) is Tensor and values.is_cpu and values.is_contiguous() and not values.is_neg()
    if is_plain and room.is_cpu and values.dtype == dtype and values.numel() > _ONE_THREAD_NUMEL:
        ctypes.memmove(room.data_ptr(), values.data_ptr(), len(room))
    else:
        room.view(dtype).view(values.shape).copy_(values)


def _blocks(source: int, destination: int, rows: int, width: int, stride: int) -> list[_Block]:
    if width == stride:
        return [(source, destination, rows * width)]
    return [(source + row * width, destination + row * stride, width) for row in range(rows)]


def _allocate(device: torch.device) -> Tensor:
    """A trainer may turn on torch's expandable segments at any time, and UCX writes from them 300 times slower."""
    num_bytes = _BUFFER_BYTES[device.type]
    if device.type == "cpu":
        return torch.empty(num_bytes, dtype=torch.uint8)
    with torch.cuda.device(device):
        try:
            memory = DeviceBytes(device.index, num_bytes)
        except CudaError:
            torch.cuda.empty_cache()
            memory = DeviceBytes(device.index, num_bytes)
        return torch.as_tensor(memory, device=device)
