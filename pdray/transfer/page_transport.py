"""Carries out a node's transfer effects, and reports how each one ends."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pdray.protocol.cluster import Endpoint
from pdray.protocol.events import Connect, Connected, Disconnect, Event, Fence, Fenced, WriteEnded, WritePages
from pdray.protocol.geometry import PoolGeometry
from pdray.transfer.addressing import Memory, one_block, page_blocks
from pdray.transfer.agent import Agent, TransferError

logger = logging.getLogger(__name__)

SLOW_GPU_LINK = 5e9  # bytes a second; UCX's silent fallbacks reach about a tenth of this


class _Link:
    """Each has its own thread, as a copy on one host blocks, and a stalled peer must hold up no other."""

    def __init__(self, peer: Endpoint) -> None:
        self.peer = peer
        self.closed = threading.Event()
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=f"link-{peer.agent}")


class PageTransport:
    def __init__(
        self,
        name: str,
        pool: Memory,
        geometry: PoolGeometry,
        post: Callable[[Event], None],
        *,
        loopback: bool,
    ) -> None:
        self._name, self._pool, self._geometry, self._post = name, pool, geometry, post
        self._loopback = loopback
        self._links: dict[str, _Link] = {}
        self._agent, self.endpoint = self._open(generation=0)

    def perform(self, effect: Connect | Disconnect | WritePages | Fence) -> None:
        match effect:
            case Connect(peer):
                link = self._links[peer.agent] = _Link(peer)
                link.thread.submit(self._connect, link)
            case WritePages(agent=agent):
                self._links[agent].thread.submit(self._write, self._links[agent], effect)
            case Disconnect(agent):
                link = self._links.pop(agent)
                link.closed.set()
                # Waited for, so that a new link to the same agent is not undone by this one's end.
                link.thread.shutdown(cancel_futures=True)
                self._agent.disconnect(link.peer)
            case Fence():
                self._agent.close()
                self._agent, self.endpoint = self._open(self.endpoint.generation + 1)
                self._post(Fenced(self.endpoint))

    def _open(self, generation: int) -> tuple[Agent, Endpoint]:
        agent = Agent(f"{self._name}.{generation}", loopback=self._loopback)
        scratch_bytes = self._geometry.num_scratch_pages * self._geometry.page_bytes
        return agent, agent.expose(self._pool, generation=generation, scratch_bytes=scratch_bytes)

    def _connect(self, link: _Link) -> None:
        try:
            self._agent.connect(link.peer)
            # The first write also pays for setting up the connection, which a request should not.
            rate = max(self._test_write(link) for _ in range(3))
        except TransferError as error:
            self._report(link, Connected(link.peer.agent, ok=False), error)
            return
        if warning := slow_link_warning(self.endpoint, link.peer, rate):
            logger.warning(warning)
        self._report(link, Connected(link.peer.agent, ok=True))

    def _test_write(self, link: _Link) -> float:
        num_bytes = min(self.endpoint.scratch_bytes, link.peer.scratch_bytes)
        block = one_block(self.endpoint.scratch_offset, link.peer.scratch_offset, num_bytes)
        began = time.perf_counter()
        self._agent.write(self._pool, link.peer, block, link.closed.is_set)
        return num_bytes / (time.perf_counter() - began)

    def _write(self, link: _Link, write: WritePages) -> None:
        blocks = page_blocks(write.source, write.destination, self._geometry.page_bytes)
        try:
            self._agent.write(self._pool, link.peer, blocks, link.closed.is_set)
        except TransferError as error:
            self._report(link, WriteEnded(write, ok=False), error)
        else:
            self._report(link, WriteEnded(write, ok=True))

    def _report(self, link: _Link, event: Event, error: TransferError | None = None) -> None:
        if link.closed.is_set():
            return
        if error:
            logger.warning("the link from %s to %s failed: %s", self.endpoint.agent, link.peer.agent, error)
        self._post(event)


def slow_link_warning(source: Endpoint, peer: Endpoint, bytes_per_second: float) -> str | None:
    if source.device == peer.device == "cuda" and bytes_per_second < SLOW_GPU_LINK:
        return (
            f"the GPU link from {source.agent} to {peer.agent} moved only {bytes_per_second / 1e9:.2f} GB/s, "
            "so UCX has probably fallen back to TCP or host copies; "
            "check UCX_TLS, and run with UCX_PROTO_INFO=y to see what it chose"
        )
    return None
