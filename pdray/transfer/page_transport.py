"""Carries out one rank's part of a node's transfer effects."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pdray.protocol.cluster import Endpoint
from pdray.protocol.events import Connect, Disconnect, LinkMoved, WritePages
from pdray.protocol.geometry import Device, PoolGeometry
from pdray.protocol.shard import Shard
from pdray.transfer.addressing import Blocks, Memory, one_block
from pdray.transfer.agent import Agent, TransferError, this_machine
from pdray.transfer.resharding import HeadMap, head_map

logger = logging.getLogger(__name__)

SLOW_GPU_LINK = 5e9  # bytes a second; UCX's silent fallbacks reach about a tenth of this
_REPORT_SECONDS = 0.25


class _Target(NamedTuple):
    """One rank of a peer, and the heads of a page and of a state that this rank writes to it."""

    rank: Endpoint
    page_heads: HeadMap | None
    state_heads: HeadMap | None


class _Connection:
    """Each has its own thread, as a copy on one host blocks, and a stalled peer must hold up no other."""

    def __init__(self, peer: Endpoint, targets: list[_Target]) -> None:
        self.peer, self.targets = peer, targets
        self.closed = threading.Event()
        self.mappings = contextlib.ExitStack()
        self.reported_at = 0.0  # or when the present write began
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=f"link-{peer.agent}")


class PageTransport:
    """The futures say whether this rank's part went well. `on_progress` is told of links whose writes take long."""

    def __init__(
        self,
        name: str,
        device: Device,
        geometry: PoolGeometry,
        shard: Shard,
        num_kv_heads: int,
        *,
        num_state_heads: int = 0,
        loopback: bool,
        writes: bool,
        on_progress: Callable[[LinkMoved], None],
    ) -> None:
        self._name, self._geometry = name, geometry
        self._shard, self._num_kv_heads, self._loopback = shard, num_kv_heads, loopback
        self._num_state_heads, self._writes, self._on_progress = num_state_heads, writes, on_progress
        self._links: dict[str, _Connection] = {}
        self.endpoint = Endpoint(
            name, -1, b"", 0, device, 0, 0, 0, this_machine(), False, shard=shard, is_open=False, pid=os.getpid()
        )

    def open(self, pool: Memory) -> None:
        """Registers the pool with a new agent, so that nothing a peer knew of an earlier one can reach it."""
        self._pool, generation = pool, self.endpoint.generation + 1
        agent = Agent(f"{self._name}.{generation}", loopback=self._loopback, writes=self._writes)
        scratch_bytes = self._geometry.num_scratch_pages * self._geometry.page_bytes
        scratch_offset = self._geometry.state_offset - scratch_bytes
        endpoint = agent.expose(pool, generation=generation, scratch_bytes=scratch_bytes)
        self._agent, self.endpoint = agent, replace(endpoint, shard=self._shard, scratch_offset=scratch_offset)

    def close(self) -> None:
        """No link may be left, and no peer may have one to this pool."""
        assert not self._links
        self._agent.close()
        self.endpoint = self.endpoint.closed()

    def connect(self, effect: Connect) -> Future[bool]:
        peer = effect.endpoint
        totals = self._num_kv_heads, self._num_state_heads
        ranks = [_Target(rank, *(head_map(self._shard, rank.shard, total) for total in totals)) for rank in peer.ranks]
        targets = [target for target in ranks if target.page_heads or target.state_heads]
        link = self._links[peer.agent] = _Connection(peer, targets)
        return link.thread.submit(self._connect, link)

    def write(self, effect: WritePages) -> Future[bool]:
        link = self._links[effect.agent]
        return link.thread.submit(self._write, link, effect)

    def disconnect(self, effect: Disconnect) -> None:
        link = self._links.pop(effect.agent)
        link.closed.set()
        link.thread.shutdown()  # waited for, so that a new link to the same agent is not undone by this one's end
        for rank, _, _ in link.targets:
            self._agent.disconnect(rank)
        link.mappings.close()

    def fence(self) -> Endpoint:
        self._agent.close()
        self.open(self._pool)
        return self.endpoint

    def _connect(self, link: _Connection) -> bool:
        link.reported_at = time.monotonic()
        try:
            for rank, _, _ in link.targets:
                self._agent.connect(rank)
                link.mappings.enter_context(self._agent.keep_mapped(self._pool, rank))
                # The first write also pays for setting up the connection, which a request should not.
                rate = max(self._test_write(link, rank) for _ in range(3))
                if warning := slow_link_warning(self.endpoint, rank, rate):
                    logger.warning(warning)
        except TransferError as error:
            return self._failed(link, error)
        return True

    def _test_write(self, link: _Connection, rank: Endpoint) -> float:
        num_bytes = min(self.endpoint.scratch_bytes, rank.scratch_bytes)
        block = one_block(self.endpoint.scratch_offset, rank.scratch_offset, num_bytes)
        began = time.perf_counter()
        self._copy(link, rank, block)
        return num_bytes / (time.perf_counter() - began)

    def _write(self, link: _Connection, write: WritePages) -> bool:
        if link.closed.is_set():
            return False
        link.reported_at = time.monotonic()
        try:
            for target in link.targets:
                if _holds(self._shard, write.source_rank) and _holds(target.rank.shard, write.destination_rank):
                    self._copy(link, target.rank, self._blocks(write, target))
        except TransferError as error:
            return self._failed(link, error)
        return True

    def _blocks(self, write: WritePages, target: _Target) -> Blocks:
        geometry, parts = self._geometry, [np.empty((0, 3), np.uint64)]
        if target.page_heads:
            parts.append(target.page_heads.blocks(write.source, write.destination, geometry.page_bytes))
        if target.state_heads and write.state:
            blocks = target.state_heads.blocks(write.state[:1], write.state[1:], geometry.state_bytes)
            parts.append(blocks + one_block(geometry.state_offset, target.rank.state_offset, 0))
        return np.concatenate(parts)

    def _copy(self, link: _Connection, rank: Endpoint, blocks: Blocks) -> None:
        def report() -> None:
            if time.monotonic() - link.reported_at > _REPORT_SECONDS:
                link.reported_at = time.monotonic()
                self._on_progress(LinkMoved(link.peer.agent))

        self._agent.write(self._pool, rank, blocks, link.closed.is_set, report)

    def _failed(self, link: _Connection, error: TransferError) -> bool:
        if not link.closed.is_set():
            logger.warning("the link from %s to %s failed: %s", self.endpoint.agent, link.peer.agent, error)
        return False


def _holds(shard: Shard, dp_rank: int) -> bool:
    return shard.rank == dp_rank or not shard.data_parallel


def slow_link_warning(source: Endpoint, peer: Endpoint, bytes_per_second: float) -> str | None:
    if source.device == peer.device == "cuda" and bytes_per_second < SLOW_GPU_LINK:
        return (
            f"the GPU link from {source.agent} to {peer.agent} moved only {bytes_per_second / 1e9:.2f} GB/s, "
            "so UCX has probably fallen back to TCP or host copies; "
            "check UCX_TLS, and run with UCX_PROTO_INFO=y to see what it chose"
        )
    return None
