"""A NIXL agent on UCX, set up to avoid that library's traps."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nixl import _bindings as nixl

from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import Device
from pdray.transfer.addressing import Blocks, Memory

_SEGMENTS = {"cpu": nixl.DRAM_SEG, "cuda": nixl.VRAM_SEG}
_NIXL_ERRORS = (RuntimeError, *(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error")))


class TransferError(Exception):
    """A connection or a write failed, or was given up."""

    def __init__(self, message: str, unfinished: list[str] | None = None) -> None:
        super().__init__(message)
        self.unfinished = unfinished or []  # of several peers, those in which bytes may yet land


class Agent:
    """Only ever writes: over TCP, a reader that dies can abort the process that it reads from.

    A name cannot be used twice, even by a restarted process.
    """

    def __init__(self, name: str, *, loopback: bool) -> None:
        if Path("/dev/nvidiactl").exists():  # UCX warns of settings that it has no use for
            # With this cache on, a dead peer's GPU pool stays allocated here, and its successor has no room.
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        # A blocking connect to a host that has gone would hold the agent's lock against every other peer.
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")
        if loopback:  # agents listen without authentication
            os.environ["UCX_NET_DEVICES"] = "lo"
        config = nixl.nixlAgentConfig()
        config.useProgThread = True  # or the receiving side moves nothing
        config.pthrDelay = 100_000  # microseconds asleep when idle; NIXL's public API spins on a whole core
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        self.name = name
        self._agent: Any = nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})

    def register(self, memory: Memory) -> None:
        region = (memory.address, memory.num_bytes, memory.device_index, "")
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
            tcp_only=is_tcp_only(os.environ.get("UCX_TLS", "all")),
        )

    def connect(self, peer: Endpoint) -> None:
        with _translated():
            self._agent.loadRemoteMD(peer.metadata)

    def disconnect(self, peer: Endpoint) -> None:
        """Frees what this side holds. It does not stop a write that is under way."""
        with contextlib.suppress(nixl.nixlNotFoundError):  # NIXL forgets a failed peer by itself
            self._agent.invalidateRemoteMD(peer.agent)

    def write(self, source: Memory, peer: Endpoint, blocks: Blocks, give_up: Callable[[], bool]) -> None:
        """Blocks until the bytes have landed. After `give_up` says yes they may still land, at any time."""
        local = _descriptors(source.device, source.device_index, blocks[:, 0] + source.address, blocks[:, 2])
        remote = _descriptors(peer.device, peer.device_index, blocks[:, 1] + peer.address, blocks[:, 2])
        with _translated():
            handle = self._agent.createXferReq(nixl.NIXL_WRITE, local, remote, peer.agent)
            try:
                began, state = time.monotonic(), self._agent.postXferReq(handle)
                while state == nixl.NIXL_IN_PROG and not give_up():
                    time.sleep(min(0.02, (time.monotonic() - began) / 16))
                    state = self._agent.getXferStatus(handle)
            finally:
                self._agent.releaseXferReq(handle)
        if state != nixl.NIXL_SUCCESS:
            raise TransferError(f"the write to {peer.agent} did not end")

    def close(self) -> None:
        """Shuts out writers that use the network. One that copies directly is not stopped."""
        self._agent = None


def this_machine() -> str:
    """The same for all containers on one kernel, which UCX can copy between."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_tcp_only(transports: str) -> bool:
    return set(transports.split(",")) <= {"tcp", "cuda_copy", "self"}


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except _NIXL_ERRORS as error:
        raise TransferError(f"{type(error).__name__}: {error}") from None


def _descriptors(device: Device, device_index: int, addresses: Blocks, lengths: Blocks) -> Any:
    rows = np.column_stack([addresses, lengths, np.full_like(lengths, device_index)])
    return nixl.nixlXferDList(_SEGMENTS[device], rows)
