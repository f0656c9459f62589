"""Finds out which transport UCX takes to a peer, and judges its speed."""

import contextlib
import re
import time
import uuid
from pathlib import Path

import torch
from msgspec import Struct

from pdray.check.findings import Finding
from pdray.protocol.cluster import Endpoint
from pdray.protocol.geometry import Device
from pdray.transfer.addressing import memory_of, one_block
from pdray.transfer.agent import Agent
from pdray.transfer.page_transport import SLOW_GPU_LINK

_BUFFER_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}
_FIRST_BYTES = 64 << 10
_ENOUGH_SECONDS = 0.25
_PATIENCE = 15.0
# Below these, a handoff takes longer than its prefill for most models.
_LEAST_BYTES_PER_SECOND = {"cpu": 50e6, "cuda": 1e9}

UNREACHABLE = (
    "let the hosts reach each other on every TCP port, and set UCX_NET_DEVICES to an interface that they share; "
    "if UCX_TLS is set, it needs tcp, and cuda_copy with GPUs"
)
_ADVICE = {
    ("cuda", True): "UCX should take cuda_ipc here: unset UCX_TLS, and let the nodes' containers share one IPC and "
    "PID namespace and see each other's GPUs",
    ("cuda", False): "give the hosts RDMA (the device and IPC_LOCK in containers, and nvidia-peermem or dma-buf), "
    "and name it in UCX_NET_DEVICES; or keep prefill and decode nodes on one host, or serve with --prefill 0",
    ("cpu", True): "UCX should take cma here: unset UCX_TLS, allow ptrace between the nodes (SYS_PTRACE in a "
    "container), and stop other busy programs",
    ("cpu", False): "set UCX_NET_DEVICES to the hosts' fastest interface; or keep prefill and decode nodes on one "
    "host, or serve with --prefill 0",
}


class LinkSpeed(Struct, frozen=True):
    transport: str
    bytes_per_second: float


class LinkEnd:
    """One end of a handoff. UCX must log to `ucx_log` with UCX_PROTO_INFO=y, as it has no call that tells."""

    def __init__(self, device: Device, ucx_log: Path, *, loopback: bool) -> None:
        if device == "cuda":
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")  # as a node does
        self._buffer = torch.ones(_BUFFER_BYTES[device], dtype=torch.uint8, device=device)
        self._buffer[0].item()  # waits for the fill
        self._ucx_log, self._loopback = ucx_log, loopback
        self._receiver = Agent(uuid.uuid4().hex, loopback=loopback)
        self.endpoint = self._receiver.expose(memory_of(self._buffer))

    def write_to(self, peer: Endpoint) -> LinkSpeed:
        """Writes ever more, until that takes long enough to be timed."""
        source, deadline = memory_of(self._buffer), time.monotonic() + _PATIENCE
        logged = len(self._read_log())
        with contextlib.closing(Agent(uuid.uuid4().hex, loopback=self._loopback, writes=True)) as agent:
            agent.register(source)
            agent.connect(peer)

            def seconds_for(num_bytes: int) -> float:
                began = time.monotonic()
                agent.write(source, peer, one_block(0, 0, num_bytes), lambda: time.monotonic() > deadline)
                return time.monotonic() - began

            with agent.keep_mapped(source, peer):
                seconds_for(num_bytes := _FIRST_BYTES)  # this one also sets up the connection
                while min(seconds_for(num_bytes) for _ in range(2)) < _ENOUGH_SECONDS and num_bytes < source.num_bytes:
                    num_bytes = min(4 * num_bytes, source.num_bytes)
                rate = num_bytes / min(seconds_for(num_bytes) for _ in range(2))
            agent.disconnect(peer)
        return LinkSpeed(chosen_transport(self._read_log()[logged:]), rate)

    def _read_log(self) -> str:
        return self._ucx_log.read_text(errors="replace") if self._ucx_log.exists() else ""


def chosen_transport(log: str) -> str:
    """From the row for the largest messages, in the last table of writes that UCX has logged."""
    tables = re.findall(r"remote memory write by ucp_put.*?\.\.inf *\|[^|\n]*\|([^|\n]*)\|", log, re.DOTALL)
    return " ".join(tables[-1].split()) if tables else "a transport that UCX did not name"


def judge_link(speed: LinkSpeed, device: Device, *, same_host: bool) -> Finding:
    rate, advice = speed.bytes_per_second, _ADVICE[device, same_host]
    why = f"{rate / 1e9:.3g} GB/s over {speed.transport}"
    figures: dict[str, float | str] = {"transport": speed.transport, "bytes_per_second": rate}
    if rate < (least := _LEAST_BYTES_PER_SECOND[device]):
        return Finding("failed", f"only {why}, and handoffs need {least / 1e9:g} GB/s", advice, figures=figures)
    is_tcp = "tcp/" in speed.transport
    if (is_tcp and same_host) or (device == "cuda" and (is_tcp or rate < SLOW_GPU_LINK)):
        return Finding("passed", f"{why}, which is a slow way", advice, figures=figures)
    return Finding("passed", why, figures=figures)
