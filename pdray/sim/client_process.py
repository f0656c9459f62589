"""A caller's session, which judges everything that it is given."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from pdray.core.dispatcher import Dispatcher
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.errors import PdrayError, QueueFullError
from pdray.protocol.requests import AbortMatching, ClientMessage, FinishReason, Output, Refused, Request
from pdray.sim.clock import Process, Script
from pdray.sim.oracle import Oracle
from pdray.sim.world import World

LEASE_SECONDS = 5.0
_TICK_SECONDS = 0.25


@dataclass(eq=False)
class Stream:
    """All that one request has been given."""

    request: Request
    oracle: Oracle
    outputs: list[Output] = field(default_factory=list)
    ending: FinishReason | PdrayError | None = None
    abandoned: bool = False

    @property
    def tokens(self) -> list[int]:
        return [token for output in self.outputs for token in output.token_ids]

    @property
    def done(self) -> bool:
        return self.abandoned or self.ending is not None

    @property
    def succeeded(self) -> bool:
        return isinstance(self.ending, FinishReason) and self.ending.type != "abort"

    def receive(self, item: Output | PdrayError) -> None:
        assert not self.done, f"{item} followed the end of its request"
        if isinstance(item, QueueFullError):
            assert not (self.outputs or self.request.wait_for_room), "it was refused though admitted or willing to wait"
        if isinstance(item, PdrayError):
            self.ending = item
        else:
            self.oracle.check(item)
            self.outputs.append(item)
            self.ending = item.finish


class ClientProcess(Process):
    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.clock, name)
        self.streams: list[Stream] = []
        self.num_nodes_lost = 0
        self._world, self._view = world, View()
        self._dispatcher = Dispatcher[Stream](name, world.clock.now)
        world.clients[name] = self, self._on_replies
        self.spawn(self._keep_time())

    def submit(self, requests: list[Request]) -> list[Stream]:
        streams = [Stream(request, Oracle(request, self._world.history)) for request in requests]
        self.streams += streams
        self._dispatcher.submit([(stream, stream.request) for stream in streams], self._world.clock.now)
        self._pump()
        return streams

    def abort(self, stream: Stream) -> None:
        self._dispatcher.abort(stream, "aborted on request")
        self._pump()

    def abort_matching(self, rid: str | None) -> None:
        self._dispatcher.abort_matching(rid)
        self._pump()

    def disconnect(self, stream: Stream) -> None:
        stream.abandoned |= not stream.done
        self._dispatcher.cancel(stream)
        self._pump()

    def on_view(self, view: View) -> None:
        self.num_nodes_lost += len(set(self._view.decode_nodes) - set(view.decode_nodes))
        self._view = view
        self._dispatcher.on_view(view, self._world.clock.now)
        self._pump()

    def kill(self) -> None:
        super().kill()
        for stream in self.streams:
            stream.abandoned |= not stream.done
        for node, post in self._world.nodes.values():
            node.after(LEASE_SECONDS, partial(post, AbortMatching(client=self.name)))

    def _on_replies(self, replies: list[Output | Refused]) -> None:
        self._dispatcher.on_replies(replies)
        self._pump()

    def _keep_time(self) -> Script:
        while True:
            yield _TICK_SECONDS
            if self._dispatcher.needs_frequent_ticks:
                self._dispatcher.tick(self._world.clock.now)
                self._pump()

    def _pump(self) -> None:
        dispatcher, network = self._dispatcher, self._world.network
        for stream, item in dispatcher.outputs:
            stream.receive(item)
        batches: defaultdict[NodeId, list[ClientMessage]] = defaultdict(list)
        for node, message in dispatcher.mail:
            batches[node].append(message)
        dispatcher.outputs, dispatcher.mail, dispatcher.moves = [], [], []
        for node, batch in batches.items():
            for _ in range(network.num_copies()):
                network.send_in_order(self, self._world.nodes[node][0], partial(self._deliver, node, batch))

    def _deliver(self, node: NodeId, batch: list[ClientMessage]) -> None:
        for message in batch:
            self._world.nodes[node][1](message)
