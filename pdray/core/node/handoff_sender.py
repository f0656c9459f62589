"""A prefill node's side of its handoffs."""

from dataclasses import dataclass, field

from pdray.core.cache.holdings import Holdings
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.node.context import Context
from pdray.protocol.cluster import Endpoint, NodeId
from pdray.protocol.events import Connect, Connected, Disconnect, LinkMoved, Send, WriteEnded, WritePages
from pdray.protocol.handoff import Attempt, Stalled


@dataclass
class _Link:
    peer: NodeId
    endpoint: Endpoint
    moved_at: float  # when bytes last landed, or a write began after a rest
    connecting: bool = True
    broken: bool = False
    stalled: bool = False
    writes: list[WritePages] = field(default_factory=list)


class HandoffSender:
    """Keeps a link to each decode node, and holds source pages and states for as long as a write reads them."""

    def __init__(self, context: Context, caches: list[KVCacheManager]) -> None:
        self.bytes_sent = 0
        self._context, self._caches = context, caches
        self._links: dict[str, _Link] = {}
        self._generations: dict[NodeId, int] = {}  # of each member's agent, since every turn asks for every link

    @property
    def has_writes(self) -> bool:
        return any(link.writes for link in self._links.values())

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    @property
    def is_connecting(self) -> bool:
        return any(map(self.is_pending, self._links))

    def is_writing(self, attempt: Attempt, agent: str) -> bool:
        return agent in self._links and any(write.attempt == attempt for write in self._links[agent].writes)

    def is_pending(self, agent: str) -> bool:
        """Whether jobs for this agent should wait for its link to come up, or to be closed and tried anew."""
        link = self._links.get(agent)
        return link is not None and (link.connecting or link.broken) and not link.stalled

    def is_up(self, agent: str) -> bool:
        link = self._links.get(agent)
        return link is not None and not (link.connecting or link.broken or link.stalled)

    def is_retired(self, peer: NodeId, endpoint: Endpoint) -> bool:
        return self._generations.get(peer, 0) > endpoint.generation or self._context.cluster_state.is_evicted(peer)

    def connect(self, peer: NodeId, endpoint: Endpoint) -> None:
        may_connect = endpoint.is_open and self._context.endpoint.is_open and not self._pools_sleep
        if may_connect and endpoint.agent not in self._links and not self.is_retired(peer, endpoint):
            self._links[endpoint.agent] = _Link(peer, endpoint, self._context.now)
            self._context.effects.append(Connect(endpoint))

    def write(self, write: WritePages) -> None:
        link = self._links[write.agent]
        if not link.writes:
            link.moved_at = self._context.now
        link.writes.append(write)
        self._caches[write.source_rank].hold(write.source, write.state[0] if write.state else None)
        self._context.effects.append(write)

    def on_cluster_state(self) -> None:
        self._generations = {member.id: member.endpoint.generation for member in self._context.cluster_state.members}
        for member in self._context.members("decode"):
            self.connect(member.id, member.endpoint)

    def on_connected(self, event: Connected) -> None:
        if link := self._links.get(event.agent):
            link.connecting, link.stalled, link.broken = False, False, not event.ok

    def on_link_moved(self, event: LinkMoved) -> None:
        if link := self._links.get(event.agent):
            link.moved_at = self._context.now

    def on_write_ended(self, event: WriteEnded) -> None:
        link = self._links.get(event.write.agent)
        if link is None or event.write not in link.writes:
            return
        link.writes.remove(event.write)
        link.moved_at, link.stalled = self._context.now, False
        link.broken |= not event.ok
        self._give_back(event.write)
        if event.ok:
            self.bytes_sent += self._context.config.geometry.bytes_of(len(event.write.source), bool(event.write.state))

    def supervise(self) -> set[str]:
        """Closes the links that are done for, and returns the agents whose jobs must fail."""
        context = self._context
        failing = set()
        for agent, link in list(self._links.items()):
            overdue = context.now - link.moved_at > context.config.handoff.write_timeout
            if overdue and (link.writes or link.connecting) and not link.stalled:
                link.stalled = True
                attempts = dict.fromkeys(write.attempt for write in link.writes)
                context.effects += [Send(link.peer, Stalled(attempt)) for attempt in attempts]
            link.broken |= self.is_retired(link.peer, link.endpoint)
            link.broken |= self._pools_sleep and not self._may_be_copying(link)
            if link.broken or link.stalled:
                failing.add(agent)
            if link.broken and (not link.writes or self._is_shut_out(link)):
                for write in self._links.pop(agent).writes:
                    self._give_back(write)
                context.effects.append(Disconnect(agent))
        return failing

    @property
    def _pools_sleep(self) -> bool:
        return "kv_cache" in self._context.cluster_state.asleep

    def _may_be_copying(self, link: _Link) -> bool:
        """The peer can shut out a test write on the network, but not a direct one."""
        return link.connecting and not link.stalled and self._context.endpoint.can_copy_directly(link.endpoint)

    def _give_back(self, write: WritePages) -> None:
        states = [write.state[0]] if write.state else []
        self._caches[write.source_rank].give_back(Holdings(pages=write.source, states=states))

    def _is_shut_out(self, link: _Link) -> bool:
        """Whether the writes that have not ended can no longer reach pages that anyone will read."""
        if self._context.cluster_state.is_evicted(link.peer):
            return True
        direct = self._context.endpoint.can_copy_directly(link.endpoint)
        return not direct and self.is_retired(link.peer, link.endpoint)
