"""A caller's session, which judges everything that it is given."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import TypeVar

from msgspec.structs import replace

from pdray.core.controller.controller import Controller
from pdray.core.controller.operation import Steps
from pdray.core.dispatcher import Cause, Dispatcher, OwnedTokens
from pdray.protocol.aborts import AbortInquiry, AbortNews
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.errors import PdrayError, QueueFullError
from pdray.protocol.moves import MOVED
from pdray.protocol.requests import (
    Abort,
    AbortMatching,
    ClientMessage,
    FinishReason,
    NodeReply,
    Output,
    Request,
    RequestKey,
    StepTokens,
    Submit,
)
from pdray.sim.clock import Process, Script
from pdray.sim.control import ControlCall, ControlCalls
from pdray.sim.oracle import Oracle
from pdray.sim.world import World

LEASE_SECONDS = 5.0
ABORTED_BY_OWNER = "aborted by its owner"
_TICK_SECONDS = 0.25

T = TypeVar("T")


@dataclass(eq=False)
class Stream:
    """All that one request has been given."""

    request: Request
    oracle: Oracle
    made_at: float
    announced_at: float = inf  # when the controller first answered an inquiry that was sent after that
    is_aborting: bool = False  # its client has told its node to end it
    outputs: list[Output] = field(default_factory=list)
    route: list[tuple[str, Cause | None]] = field(default_factory=list)  # its nodes, and why it left the one before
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

    def receive_row(self, step: StepTokens, row: int) -> None:
        """All else is as its last output said."""
        news = {"token_ids": [step.token_ids[row]], "logprobs": [step.logprobs[row]], "routes": step.routes[row]}
        self.receive(replace(self.outputs[-1], version=step.version, kv_spans=[], **news))


class ClientProcess(Process):
    def __init__(self, world: World, control: ControlCalls, name: str) -> None:
        super().__init__(world.clock, name)
        self.streams: list[Stream] = []
        self.num_nodes_lost = 0
        self._world, self._control, self._view = world, control, View()
        self._view_made_at = 0.0
        self._is_inquiring = False
        self._stream_by_request: dict[int, Stream] = {}  # each has its own copy
        self._stream_of: dict[RequestKey, Stream] = {}
        self._dispatcher = Dispatcher[Stream](name, world.clock.now, world.setup.moves)
        world.clients[name] = self, self._on_replies
        self.spawn(self._keep_time())

    def submit(self, requests: list[Request]) -> list[Stream]:
        streams = [Stream(replace(each), Oracle(each, self._world.history), self._world.clock.now) for each in requests]
        self._stream_by_request |= {id(stream.request): stream for stream in streams}
        self.streams += streams
        self._dispatcher.submit([(stream, stream.request) for stream in streams], self._world.clock.now)
        self._pump()
        return streams

    def abort(self, stream: Stream) -> None:
        self._dispatcher.abort(stream, ABORTED_BY_OWNER)
        self._pump()

    def abort_matching(self, rid: str | None) -> ControlCall:
        """Returns once the controller has logged it, and each node has it or is lost."""
        world, call = self._world, ControlCall(self._world.clock.now)
        audited, awaited = world.aborts.on_call(rid), set(self._view.decode_nodes)
        self._dispatcher.abort_matching(rid)
        self._pump()
        for node in self._view.decode_nodes:
            world.network.send_in_order(self, world.nodes[node][0], partial(awaited.discard, node))

        def log(controller: Controller) -> Steps[None]:
            yield from controller.abort(rid)
            audited.logged_at, audited.logged_by = world.clock.now, self._control.process

        def wait_for_nodes() -> Script:
            while any(world.nodes[node][0].alive for node in awaited):
                yield 0.01
            audited.returned_at = world.clock.now
            call.end(world.clock.now)

        self._ask_controller(log, lambda _: self.spawn(wait_for_nodes()))
        return call

    def disconnect(self, stream: Stream, *, at_stop_string: bool = False) -> None:
        stream.abandoned |= not stream.done
        self._dispatcher.cancel(stream, is_complete=at_stop_string)
        self._pump()

    def on_view(self, view: View, made_at: float) -> None:
        self.num_nodes_lost += len(set(self._view.decode_nodes) - set(view.decode_nodes))
        self._view, self._view_made_at = view, made_at
        self._dispatcher.on_view(view, self._world.clock.now)
        self._pump()
        self._check_survivors()

    def kill(self) -> None:
        super().kill()
        for stream in self.streams:
            stream.abandoned |= not stream.done
        for node, post in self._world.nodes.values():
            node.after(LEASE_SECONDS, partial(post, AbortMatching(client=self.name)))

    def _on_replies(self, replies: list[NodeReply]) -> None:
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
        for output in dispatcher.outputs:
            if isinstance(output, OwnedTokens):
                for row, owner in enumerate(output.owners):
                    if owner:
                        owner.receive_row(output.tokens, row)
                continue
            stream, item = output
            stream.receive(item)
            if isinstance(stream.ending, FinishReason):
                self._world.aborts.check_reason(stream.request.rid, stream.made_at, stream.ending.message)
        for move in dispatcher.moves:
            move.owner.route.append((move.to.name, move.cause if move.previous else None))
        batches: defaultdict[NodeId, list[ClientMessage]] = defaultdict(list)
        for node, message in dispatcher.mail:
            batches[node].append(message)
            if isinstance(message, Submit):
                self._stream_of[message.key] = self._stream_by_request[id(message.request)]
            elif isinstance(message, Abort) and message.message != MOVED:
                self._stream_of[message.key].is_aborting = True
        dispatcher.outputs, dispatcher.mail, dispatcher.moves = [], [], []
        for node, batch in batches.items():
            for _ in range(network.num_copies()):
                network.send_in_order(self, self._world.nodes[node][0], partial(self._deliver, node, batch))
        if inquiry := dispatcher.take_abort_inquiry():
            self._inquire(inquiry)

    def _inquire(self, inquiry: AbortInquiry) -> None:
        world, streams = self._world, [stream for stream in self.streams if not stream.done]

        def read(controller: Controller) -> Steps[tuple[AbortNews, float]]:
            return (yield from controller.read_aborts(inquiry)), world.clock.now

        def on_answer(answer: tuple[AbortNews, float]) -> None:
            for stream in streams:
                stream.announced_at = min(stream.announced_at, answer[1])
            self._is_inquiring = False
            self._dispatcher.on_abort_news(answer[0])
            self._pump()
            self._check_survivors()

        self._is_inquiring = True
        self._ask_controller(read, on_answer)

    def _check_survivors(self) -> None:
        for stream in () if self._is_inquiring else self.streams:
            if not (stream.done or stream.is_aborting):
                self._world.aborts.check_survivor(stream.request.rid, stream.announced_at, self._view_made_at)

    def _ask_controller(self, task: Callable[[Controller], Steps[T]], on_answer: Callable[[T], None]) -> None:
        """Again and again, until a controller answers."""
        delay = self._world.network.delay

        def ask() -> None:
            call = self._control.start(task)
            call.when_done(lambda: self.after(delay(), ask if call.error else partial(on_answer, call.value)))

        self._world.outside.after(delay(), ask)

    def _deliver(self, node: NodeId, batch: list[ClientMessage]) -> None:
        for message in batch:
            self._world.nodes[node][1](message)
