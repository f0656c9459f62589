"""One-sided writes, which land in their own time and cannot be cancelled."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pdray.protocol.cluster import Endpoint, NodeId
from pdray.protocol.events import Connect, Connected, Disconnect, Event, Fence, Fenced, WriteEnded, WritePages
from pdray.sim.clock import Clock, Process, Script
from pdray.sim.network import Network
from pdray.sim.runner import HashRunner

_POLL_SECONDS = 0.25


@dataclass(eq=False)
class Trap:
    """Catches one write, and then stalls it until it is released, or fails it halfway."""

    kind: Literal["stall", "fail"]
    caught: WritePages | None = None
    released: bool = False

    def release(self) -> None:
        self.released = True


@dataclass(eq=False)
class Link:
    """Its operations run one after another. Closing it drops all but the one that has been posted."""

    writer: "Transport"
    target: "Transport"
    endpoint: Endpoint
    queue: deque[Connect | WritePages] = field(default_factory=deque)
    closed: bool = False

    @property
    def direct(self) -> bool:
        return self.writer.endpoint.can_copy_directly(self.endpoint)

    @property
    def can_land(self) -> bool:
        """A direct copy ends with its writer. Bytes on the network outlive it, but not the agent that they are for."""
        reaches = self.writer.process.alive if self.direct else self.target.endpoint is self.endpoint
        return reaches and self.target.process.alive


class Fabric:
    def __init__(self, clock: Clock, network: Network) -> None:
        self.agents: dict[str, Transport] = {}
        self.traps: deque[Trap] = deque()  # for the next writes
        self.busy_links: list[Link] = []
        self.stalled_writers: set[NodeId] = set()  # those that have ever been held up
        self._network, self._wire = network, Process(clock, "wire")

    def post(self, link: Link, operation: Connect | WritePages) -> None:
        link.queue.append(operation)
        if len(link.queue) == 1:
            self.busy_links.append(link)
            self._wire.spawn(self._carry(link))

    def _carry(self, link: Link) -> Script:
        while link.queue:
            operation, trap = link.queue[0], None
            if isinstance(operation, WritePages) and self.traps:
                trap = self.traps.popleft()
                trap.caught = operation
            yield self._network.delay()
            while link.can_land and self._is_held_up(link, trap):
                self.stalled_writers.add(link.writer.node)
                yield _POLL_SECONDS
            # Closing a link waits for its test writes.
            if link.can_land and not (link.closed and isinstance(operation, Connect)):
                assert link.target.endpoint.is_open, f"a write landed in {link.endpoint.agent}, whose pool was freed"
            ok = link.can_land and not (trap and trap.kind == "fail")
            if isinstance(operation, WritePages) and link.can_land:
                _land(link, operation, len(operation.source) if ok else len(operation.source) // 2)
            link.queue.popleft()
            if link.closed or not link.writer.process.alive:
                link.queue.clear()
            elif isinstance(operation, WritePages):
                link.writer.report(WriteEnded(operation, ok))
            else:
                link.writer.report(Connected(link.endpoint.agent, ok))
        self.busy_links.remove(link)

    def _is_held_up(self, link: Link, trap: Trap | None) -> bool:
        writer, target = link.writer.process, link.target.process
        if writer.stopped or (trap and trap.kind == "stall" and not trap.released):
            return True
        return not link.direct and (target.stopped or self._network.is_cut(writer, target))


def _land(link: Link, write: WritePages, num_pages: int) -> None:
    source, target = link.writer.runners[write.source_rank], link.target.runners[write.destination_rank]
    for read, written in zip(write.source[:num_pages], write.destination, strict=False):
        assert target.lent_to.get(written) == write.attempt, f"{write.attempt} wrote into page {written}, since reused"
        target.pages[written] = list(source.pages[read])
    if write.state and num_pages == len(write.source):
        read, written = write.state
        assert target.states_lent_to.get(written) == write.attempt, f"{write.attempt} wrote into a state since reused"
        target.states[written] = source.states[read]


class Transport:
    """One node's agent."""

    def __init__(
        self,
        fabric: Fabric,
        node: NodeId,
        process: Process,
        runners: list[HashRunner],
        post: Callable[[Event], None],
        *,
        machine: str,
        tcp_only: bool,
    ) -> None:
        self.node, self.process, self.runners = node, process, runners
        self._fabric, self._post, self._machine, self._tcp_only = fabric, post, machine, tcp_only
        self._links: dict[str, Link] = {}
        self.endpoint = self._open(generation=0)

    def close(self) -> None:
        assert not self._links, f"{self.node} freed its pool with links open"
        self.endpoint = self.endpoint.closed()

    def open(self) -> None:
        self.endpoint = self._open(self.endpoint.generation + 1)

    def perform(self, effect: Connect | Disconnect | WritePages | Fence) -> None:
        match effect:
            case Connect(endpoint):
                assert self.endpoint.is_open, f"{self.node} made a link with no pool"
                link = self._links[endpoint.agent] = Link(self, self._fabric.agents[endpoint.agent], endpoint)
                self._fabric.post(link, effect)
            case WritePages(agent=agent):
                self._fabric.post(self._links[agent], effect)
            case Disconnect(agent):
                self._links.pop(agent).closed = True
            case Fence():
                self.open()
                self._post(Fenced(self.endpoint))

    def report(self, event: Event) -> None:
        self.process.after(0, lambda: self._post(event))

    def _open(self, generation: int) -> Endpoint:
        agent = f"{self.node.name}.{self.node.incarnation}.{generation}"
        self._fabric.agents[agent] = self
        return Endpoint(agent, generation, b"", 0, "cpu", 0, 0, 0, self._machine, self._tcp_only)
