"""A NIXL agent on UCX, set up to avoid that library's traps."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from nixl import _bindings as nixl

from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import Device
from pdray.transfer import cuda
from pdray.transfer.addressing import Blocks, Memory, split_blocks

_SEGMENTS = {"cpu": nixl.DRAM_SEG, "cuda": nixl.VRAM_SEG}
_NIXL_ERRORS = (RuntimeError, *(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")))

_SLICE_SECONDS = 0.25
_SMALLEST_SLICE = 64 << 10
_FIRST_NEAR_SLICE = 256 << 20  # each copy waits its turn on a busy GPU, so there should be few
_MOST_GROWTH = 8  # a throttled link lets a first burst through at full speed

_environment_lock = threading.Lock()


class TransferError(Exception):
    """A connection or a write failed, or was given up."""


class Agent:
    """Either writes or is written to. None reads: over TCP, a reader that dies can abort the process that it reads.

    A name cannot be used twice, even by a restarted process.
    """

    def __init__(self, name: str, *, loopback: bool, writes: bool = False) -> None:
        config = nixl.nixlAgentConfig()
        # A receiver moves nothing without this thread. A writer must not have it: it has no CUDA context, and can
        # crash as it polls the writer's copies. So each write is driven by the thread that waits for it.
        config.useProgThread = not writes
        config.pthrDelay = 100_000  # microseconds asleep when idle; NIXL's public API spins on a whole core
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        self.name, self._writes = name, writes
        self._tcp_only = is_tcp_only(os.environ.get("UCX_TLS", "all"))
        self._gpu: int | None = None
        self._agent: Any = nixl.nixlAgent(name, config)
        with _ucx_settings(loopback):
            self._agent.createBackend("UCX", {})

    def register(self, memory: Memory) -> None:
        if memory.device == "cuda":
            self._gpu = memory.device_index
        region = (memory.address, memory.num_bytes, memory.device_index, "")
        with self._calling():
            self._agent.registerMem(nixl.nixlRegDList(_SEGMENTS[memory.device], [region]))

    def expose(self, memory: Memory, *, generation: int = 0, scratch_bytes: int = 0) -> Endpoint:
        """Lets others write into `memory`, whose last `scratch_bytes` take their test writes."""
        self.register(memory)
        return Endpoint(
            agent=self.name,
            generation=generation,
            metadata=self._agent.getLocalMD(),
            address=memory.address,
            device=memory.device,
            device_index=memory.device_index,
            scratch_offset=memory.num_bytes - scratch_bytes,
            scratch_bytes=scratch_bytes,
            machine=this_machine(),
            tcp_only=self._tcp_only,
            ipc_handle=cuda.ipc_handle(memory.device_index, memory.address) if memory.device == "cuda" else b"",
            pid=os.getpid(),
        )

    def connect(self, peer: Endpoint) -> None:
        """Register first: UCX decides here, and for good, whether this thread's GPU can reach the peer's."""
        with self._calling():
            self._agent.loadRemoteMD(peer.metadata)

    def disconnect(self, peer: Endpoint) -> None:
        """Frees what this side holds. It does not stop a write that is under way."""
        with self._calling(), contextlib.suppress(nixl.nixlNotFoundError):  # NIXL forgets a failed peer by itself
            self._agent.invalidateRemoteMD(peer.agent)

    def is_near(self, peer: Endpoint) -> bool:
        """Whether a write may be a copy within this machine."""
        return peer.machine == this_machine() and not (self._tcp_only or peer.tcp_only)

    def keep_mapped(self, source: Memory, peer: Endpoint) -> AbstractContextManager[None]:
        """With its cache off, UCX maps a peer's whole pool for every write, unless that is the first on its GPU."""
        if source.device == "cuda" and peer.ipc_handle and self.is_near(peer):
            return cuda.mapped(source.device_index, peer.ipc_handle)
        return contextlib.nullcontext()

    def write(
        self,
        source: Memory,
        peer: Endpoint,
        blocks: Blocks,
        give_up: Callable[[], bool],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Blocks until the bytes have landed. After `give_up` says yes they may still land, at any time.

        UCX tells only of a write's end, so this makes it in slices, sized to the link's speed, and tells of each.
        """
        assert self._writes
        limit = _FIRST_NEAR_SLICE if self.is_near(peer) else _SMALLEST_SLICE
        while len(blocks):
            piece, blocks = split_blocks(blocks, limit)
            began = time.monotonic()
            self._write_slice(source, peer, piece, give_up)
            on_progress()
            growth = min(_SLICE_SECONDS / (time.monotonic() - began), _MOST_GROWTH)
            limit = max(_SMALLEST_SLICE, int(limit * growth) // _SMALLEST_SLICE * _SMALLEST_SLICE)

    def close(self) -> None:
        """Shuts out writers that use the network. One that copies directly is not stopped."""
        with self._calling():
            self._agent = None

    def _write_slice(self, source: Memory, peer: Endpoint, blocks: Blocks, give_up: Callable[[], bool]) -> None:
        local = _descriptors(source.device, source.device_index, blocks[:, 0] + source.address, blocks[:, 2])
        remote = _descriptors(peer.device, peer.device_index, blocks[:, 1] + peer.address, blocks[:, 2])
        with self._calling():
            handle = self._agent.createXferReq(nixl.NIXL_WRITE, local, remote, peer.agent)
            try:
                began, state = time.monotonic(), self._agent.postXferReq(handle)
                while state == nixl.NIXL_IN_PROG and not give_up():
                    time.sleep(_nap(time.monotonic() - began))
                    state = self._agent.getXferStatus(handle)
            finally:
                self._agent.releaseXferReq(handle)
        if state != nixl.NIXL_SUCCESS:
            raise TransferError(f"the write to {peer.agent} did not end")

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with contextlib.nullcontext() if self._gpu is None else cuda.context_of(self._gpu):
                yield
        except _NIXL_ERRORS as error:
            raise TransferError(f"{type(error).__name__}: {error}") from None


@functools.cache
def this_machine() -> str:
    """The same for all containers on one kernel, which UCX can copy between."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_tcp_only(transports: str) -> bool:
    return set(transports.split(",")) <= {"tcp", "cuda_copy", "self"}


def _nap(waited: float) -> float:
    """Short enough that a socket's buffer does not run dry, until the link seems to have stopped."""
    return min(waited / 16, 0.0005 if waited < 1 else 0.02)


@contextlib.contextmanager
def _ucx_settings(loopback: bool) -> Iterator[None]:
    """UCX reads these as a back end is created, and no later. The process may be a trainer's, so they are put back."""
    defaults = {"UCX_TCP_CONN_NB": "y"}  # or a connect to a host that has gone holds up every other peer
    if Path("/dev/nvidiactl").exists():  # UCX warns of settings that it has no use for
        # With this cache on, a dead peer's GPU pool stays allocated here, and its successor has no room.
        defaults["UCX_CUDA_IPC_CACHE"] = "n"
    with _environment_lock:
        settings = {name: value for name, value in defaults.items() if name not in os.environ}
        if loopback:  # agents listen without authentication
            settings["UCX_NET_DEVICES"] = "lo"
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _descriptors(device: Device, device_index: int, addresses: Blocks, lengths: Blocks) -> Any:
    rows = np.column_stack([addresses, lengths, np.full_like(lengths, device_index)])
    return nixl.nixlXferDList(_SEGMENTS[device], rows)
