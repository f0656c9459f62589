"""Runs a client's state machine against real nodes, on a thread of its own."""

import asyncio
import contextlib
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ray.exceptions import ActorDiedError, RayError

from pdray.client.control import Control
from pdray.client.mailer import Mailer, with_retries
from pdray.client.sample import Sample
from pdray.core.dispatcher import PLACEMENT_TIMEOUT, Dispatcher
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.results import Result

Delivery = list[Result] | Exception
Deliver = Callable[[Delivery], object]

_FLUSH_PATIENCE = 1.0


class Session:
    """Any thread may call the public methods. Everything else runs on the session's event loop."""

    def __init__(self, control: Control) -> None:
        self.id = uuid.uuid4().hex
        self.view: View = control.call("view")
        self._control = control
        self._dispatcher = Dispatcher[Sample](self.id)
        self._deliver_to: dict[Sample, Deliver] = {}
        self._links: dict[NodeId, tuple[Mailer, asyncio.Task[None]]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._main = self._loop.create_task(self._follow_controller())
        self._thread = threading.Thread(target=self._run, name="pdray-client", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def running(self, samples: list[Sample], deliver: Deliver) -> Iterator[None]:
        """Submits the samples, and stops any that have not finished when the block is left."""
        if not self._soon(self._submit, samples, deliver):
            raise self._closed_error()
        try:
            yield
        finally:
            self._soon(self._cancel, samples)

    def abort(self, rid: str | None) -> None:
        self._soon(self._dispatcher.abort, rid)
        self.flush()

    def flush(self) -> None:
        """Waits until the nodes have what was submitted before, so that a pause cannot overtake it."""
        flushed = threading.Event()

        def begin() -> None:
            self._pump()
            mailers = [mailer.flush(_FLUSH_PATIENCE) for mailer, _ in self._links.values()]
            asyncio.gather(*mailers).add_done_callback(lambda _: flushed.set())

        if self._soon(begin):
            flushed.wait(30 * _FLUSH_PATIENCE)

    def close(self) -> None:
        self._soon(lambda: self._cancel(list(self._deliver_to), self._closed_error()))
        self.flush()
        self._soon(self._main.cancel)
        self._thread.join()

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
                runner.run(asyncio.sleep(0))  # whatever was asked for before the door shut
                self._cancel(list(self._deliver_to), self._closed_error())

    async def _follow_controller(self) -> None:
        while True:
            self._dispatcher.on_view(self.view, time.monotonic())
            for node in self._links.keys() - set(self.view.decode_nodes):
                self._unlink(node)
            self._pump()
            try:
                self.view = await self._control.actor.view.remote(self.view)
            except ActorDiedError:
                return
            except RayError:
                await asyncio.sleep(0.2)  # it is restarting, and requests go on without it

    async def _listen(self, node: NodeId, actor: Any, attached: asyncio.Event) -> None:
        await with_retries(actor.attach.remote, self.id)
        attached.set()
        cursor = 0
        while reply := await with_retries(actor.poll.remote, self.id, cursor):
            cursor, outputs = reply
            for output in outputs:
                self._dispatcher.on_output(output)
            self._pump()
        self._links.pop(node)[0].close()
        self._dispatcher.on_node_lost(node, time.monotonic())
        self._pump()

    def _submit(self, samples: list[Sample], deliver: Deliver) -> None:
        self._deliver_to |= dict.fromkeys(samples, deliver)
        self._dispatcher.submit([(sample, sample.request) for sample in samples], time.monotonic())

    def _cancel(self, samples: list[Sample], error: Exception | None = None) -> None:
        callers = {self._deliver_to.pop(sample) for sample in samples if sample in self._deliver_to}
        for sample in samples:
            self._dispatcher.cancel(sample)
        for deliver in callers if error else ():
            deliver(error)  # type: ignore[arg-type]

    def _pump(self) -> None:
        """Carries out the dispatcher's effects."""
        dispatcher = self._dispatcher
        pieces: defaultdict[Deliver, list[Result]] = defaultdict(list)
        for sample, output in _drain(dispatcher.outputs):
            if deliver := self._deliver_to.get(sample):
                pieces[deliver].append(piece := sample.piece_for(output))
                if piece.finish_reason:
                    self._cancel([sample])
        for deliver, delivery in pieces.items():
            deliver(delivery)
        if dispatcher.stranded:
            problems = "; ".join(self.view.problems)
            error = EngineUnavailableError(f"no decode node has served for {PLACEMENT_TIMEOUT:g} s ({problems})")
            self._cancel(_drain(dispatcher.stranded), error)
        for node, message in _drain(dispatcher.mail):
            if not self._closed:
                self._link(node).post(message)

    def _link(self, node: NodeId) -> Mailer:
        if node not in self._links:
            attached = asyncio.Event()
            mailer = Mailer(self._control.engine, node, hold_until=attached)
            self._links[node] = mailer, asyncio.create_task(self._listen(node, mailer.actor, attached))
        return self._links[node][0]

    def _unlink(self, node: NodeId) -> None:
        mailer, listener = self._links.pop(node)
        mailer.close()
        listener.cancel()

    def _closed_error(self) -> EngineUnavailableError:
        return EngineUnavailableError(f"the engine {self._control.engine!r} has shut down, or this handle is closed")


def _drain(items: list[Any]) -> list[Any]:
    taken, items[:] = items[:], []
    return taken
