"""Runs a client's state machine against real nodes, on a thread of its own."""

import asyncio
import atexit
import contextlib
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from ray.exceptions import ActorDiedError, RayError

from pdray.client.aborts import AbortLog
from pdray.client.call import GenerateCall, deliver
from pdray.client.control import ControllerClient, unavailable
from pdray.client.long_wait import LongWait
from pdray.client.reporter import Reporter
from pdray.client.sample import Sample
from pdray.core.dispatcher import Dispatcher, OwnedTokens
from pdray.metrics.catalogue import Metric
from pdray.metrics.request_recorder import RequestRecorder
from pdray.protocol.aborts import AbortInquiry
from pdray.protocol.cluster import PAUSE_MODES, NodeId, View
from pdray.protocol.errors import EngineUnavailableError, QueueFullError
from pdray.protocol.results import Result
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.node_api import DecodeNodeApi
from pdray.runtime.node_channel import NodeChannel, with_retries
from pdray.runtime.ray_driver import is_connected

_FLUSH_PATIENCE = 1.0
_ABORT_PATIENCE = 60.0  # longer than it takes to evict a silent node, which closes its channel
_EXIT_PATIENCE = 3.0
_CLOSE_PATIENCE = 5.0
_TICK_SECONDS = 0.1
_WATCH_SECONDS = 0.5

R = TypeVar("R")


class Session:
    """Any thread may call the public methods. Everything else runs on the session's event loop."""

    def __init__(self, control: ControllerClient, aborts: AbortLog) -> None:
        self.id = uuid.uuid4().hex
        self.view = control.get(ControllerApi.view)
        self._control, self._aborts = control, aborts
        self._dispatcher = Dispatcher[Sample](self.id, time.monotonic())
        self._reporter = Reporter(control, self.id)
        self._recorder = RequestRecorder[Sample](self._reporter.tally)
        self._call_of: dict[Sample, GenerateCall] = {}
        self._tick_due = False
        self._inquiry: asyncio.Task[None] | None = None
        self._links: dict[NodeId, tuple[NodeChannel, asyncio.Task[None]]] = {}
        self._lock = threading.RLock()  # the collector may end a stream, or a signal close the handle, at any point
        self._is_closing = self._closed = False
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._follow_controller())
        self._watcher = self._loop.create_task(self._watch())
        self._thread = threading.Thread(target=self._run, name="pdray-client", daemon=True)
        self._thread.start()
        atexit.register(self._end_at_exit)

    @contextlib.contextmanager
    def running(self, call: GenerateCall) -> Iterator[GenerateCall]:
        """Submits the call's samples, and stops any that have not finished when the block is left."""
        if self._is_closing or not self._soon(self._submit, call):
            raise unavailable(self._control.engine)
        try:
            yield call
        finally:
            if call.unfinished:
                self._soon(self._cancel, call.samples)

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        """Runs it on the session's event loop. It fails with EngineUnavailableError if the session ends first."""

        async def until_closed() -> R:
            try:
                return await work
            except asyncio.CancelledError:
                if self._closed:
                    raise unavailable(self._control.engine) from None
                raise

        with self._lock:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(until_closed(), self._loop)
        work.close()
        raise unavailable(self._control.engine)

    async def abort(self, rid: str | None) -> None:
        await asyncio.wrap_future(self.start(self._abort(rid)))

    def count(self, metric: Metric, label: str) -> None:
        self._soon(lambda: self._reporter.tally.add(metric, label=label))

    async def flush(self) -> None:
        """Waits until the engine knows of what was submitted before, so that a pause cannot overtake it."""
        await asyncio.wrap_future(self.start(self._announce()))

    def close(self) -> None:
        """Calls under way return what they have, with their unfinished samples as aborts."""
        self._is_closing = True
        with contextlib.suppress(EngineUnavailableError):
            self.start(self._abort_own()).result()
        self._soon(self._main.cancel)
        self._thread.join()

    def abandon(self) -> None:
        """Ends the session without waiting or locking, as the garbage collector may call this on any thread."""
        with contextlib.suppress(RuntimeError):  # it has ended already
            self._loop.call_soon_threadsafe(self._main.cancel)

    def _end_at_exit(self) -> None:
        """Lets the last counts of a program that never closes its handle reach the controller."""
        self.abandon()
        self._thread.join(_EXIT_PATIENCE)

    def _soon(self, action: Callable[..., object], *arguments: Any) -> bool:
        def act() -> None:
            action(*arguments)
            self._pump()

        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(act)
            return not self._closed

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(asyncio.wait([self._main]))
            finally:
                with self._lock:
                    self._closed = True
                self._control.close()
                runner.run(asyncio.sleep(0))  # whatever was asked for before the door shut
                self._fail_all()
                runner.run(self._reporter.finish(_FLUSH_PATIENCE))
                runner.run(_cancel_others())
                atexit.unregister(self._end_at_exit)

    async def _follow_controller(self) -> None:
        while True:
            self._dispatcher.on_view(self.view, time.monotonic())
            for node in self._links.keys() - set(self.view.decode_nodes):
                self._unlink(node)
            self._pump()
            try:
                self.view = await self._control.remote.call(ControllerApi.view, self.view)
            except ActorDiedError:
                return
            except RayError:
                await asyncio.sleep(0.2)  # it is restarting, and requests go on without it

    async def _listen(self, node: NodeId, channel: NodeChannel, attached: asyncio.Event) -> None:
        if (remote := channel.remote) is None:
            return
        incarnation = await with_retries(remote, DecodeNodeApi.attach, self.id, cursor := 0)
        attached.set()
        while True:
            while reply := await with_retries(remote, DecodeNodeApi.poll, self.id, cursor):
                cursor, replies = reply
                self._dispatcher.on_replies(replies)
                self._pump()
            previous, incarnation = incarnation, await with_retries(remote, DecodeNodeApi.attach, self.id, cursor)
            if incarnation == previous:
                self._dispatcher.on_lease_expired(node)
            else:
                self._dispatcher.on_node_lost(node)
            self._pump()

    async def _watch(self) -> None:
        long_wait = LongWait()
        while is_connected():
            long_wait.note(_obstacle(self.view) if self._call_of else None)
            await asyncio.sleep(_WATCH_SECONDS)
        self._main.cancel()  # Ray never answers a call that was under way when it shut down

    async def _abort_own(self) -> None:
        for sample in list(self._call_of):
            self._dispatcher.abort(sample, "aborted, as its handle was closed")
        await self._flush()
        deadline = time.monotonic() + _CLOSE_PATIENCE
        while self._call_of and time.monotonic() < deadline:  # for the tokens that the nodes still hold
            await asyncio.sleep(0.01)
        for node in list(self._links):
            self._dispatcher.on_node_lost(node)
        self._pump()

    async def _abort(self, rid: str | None) -> None:
        """Every node must have it before it returns, or it could reach a request that another client makes later."""
        self._dispatcher.abort_matching(rid)
        await asyncio.gather(self._flush(_ABORT_PATIENCE), self._control.call(ControllerApi.abort, rid))

    async def _announce(self) -> None:
        watch = self._dispatcher.abort_watch
        num_answers = watch.hurry()
        await self._flush()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ABORT_PATIENCE):
                while self._inquiry and watch.num_answers < num_answers:
                    await asyncio.wait([self._inquiry])

    async def _inquire(self, inquiry: AbortInquiry) -> None:
        news = None
        while news is None:
            try:
                news = await self._control.remote.call(ControllerApi.read_aborts, inquiry)
            except RayError:
                await asyncio.sleep(0.2)  # the session ends if the controller has gone for good
        self._inquiry = None
        self._dispatcher.on_abort_news(news)
        self._pump()

    async def _flush(self, patience: float = _FLUSH_PATIENCE) -> None:
        self._pump()
        await asyncio.gather(*(channel.flush(patience) for channel, _ in self._links.values()))

    def _submit(self, call: GenerateCall) -> None:
        self._call_of |= dict.fromkeys(call.samples, call)
        self._dispatcher.submit([(sample, sample.request) for sample in call.samples], time.monotonic())
        for sample, message in self._aborts.missed_by(call.samples):
            self._dispatcher.abort(sample, message)

    def _cancel(self, samples: list[Sample], outcome: str = "cancelled") -> None:
        for sample in samples:
            if self._call_of.pop(sample, None):
                self._recorder.on_end(sample, sample.request.rid, outcome)
            self._dispatcher.cancel(sample, is_complete=outcome == "stop")

    def _fail(self, call: GenerateCall, error: Exception) -> None:
        self._cancel(call.samples, "refused" if isinstance(error, QueueFullError) else "error")
        deliver({call: error})

    def _fail_all(self) -> None:
        for call in set(self._call_of.values()):
            self._fail(call, unavailable(self._control.engine))

    def _tick(self) -> None:
        self._tick_due = False
        self._dispatcher.tick(time.monotonic())
        self._pump()

    def _deliver(self) -> None:
        pieces: defaultdict[GenerateCall, list[Result]] = defaultdict(list)
        for item in _drain(self._dispatcher.outputs):
            if isinstance(item, OwnedTokens):
                for row, sample in enumerate(item.owners):
                    if sample and (call := self._call_of.get(sample)):
                        pieces[call].append(self._noted(sample, sample.piece_for_row(item.tokens, row)))
                continue
            sample, output = item
            if (call := self._call_of.get(sample)) is None:
                continue
            if isinstance(output, Exception):
                if earlier := pieces.pop(call, None):
                    deliver({call: earlier})
                self._fail(call, output)
            else:
                pieces[call].append(self._noted(sample, sample.piece_for(output)))
        deliver(pieces)

    def _noted(self, sample: Sample, piece: Result) -> Result:
        self._recorder.on_piece(sample, piece)
        if piece.finish_reason:
            self._cancel([sample], piece.finish_reason.type)  # its node does not know of a stop string
        return piece

    def _pump(self) -> None:
        """Carries out the dispatcher's effects."""
        dispatcher = self._dispatcher
        for sample, node, previous, cause in _drain(dispatcher.moves):
            sample.node = node.name
            if cause != "busy":  # such a move takes the sample's waits along
                sample.on_sent()
            self._recorder.on_move(sample, sample.request.rid, node, previous, cause)
        while dispatcher.outputs:
            self._deliver()
        self._reporter.send_soon()
        if dispatcher.needs_frequent_ticks and not self._tick_due:
            self._tick_due = True
            self._loop.call_later(_TICK_SECONDS, self._tick)
        for node, message in _drain(dispatcher.mail):
            if not self._closed:
                self._link(node).post(message)
        if not self._closed and (inquiry := dispatcher.take_abort_inquiry()):
            self._inquiry = self._loop.create_task(self._inquire(inquiry))

    def _link(self, node: NodeId) -> NodeChannel:
        if node not in self._links:
            attached = asyncio.Event()
            channel = NodeChannel(self._control.engine, node, hold_until=attached)
            self._links[node] = channel, asyncio.create_task(self._listen(node, channel, attached))
        return self._links[node][0]

    def _unlink(self, node: NodeId) -> None:
        channel, listener = self._links.pop(node)
        channel.close()
        listener.cancel()


async def _cancel_others() -> None:
    """The runner would do it too, but would log the errors with which calls then fail."""
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _obstacle(view: View) -> str | None:
    """What requests wait for, other than their turn."""
    if view.asleep:
        return f"wake_up: the engine's {' and '.join(sorted(view.asleep))} sleep, and it has requests of this handle's"
    if view.weights_dropped:
        return "a full weight update: the engine has no weights, and has requests of this handle's"
    if view.gate in PAUSE_MODES:
        return "continue_generation: the engine is paused, and has requests of this handle's"
    if not view.decode_nodes:
        return f"a decode node to serve ({'; '.join(view.problems)})"
    return None


def _drain(items: list[R]) -> list[R]:
    taken, items[:] = items[:], []
    return taken
