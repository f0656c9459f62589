"""A node's further rank, which does what the node's loop sends it over a socket."""

import fcntl
import os
import secrets
import signal
import threading
import time
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Listener
from typing import Any, NamedTuple, TypeVar

from pdray.actors.node.threads import describe_failure, on_new_thread, tune_for_torch
from pdray.actors.node.work_meter import WorkMeter
from pdray.protocol.cluster import NodeId, NodeResources
from pdray.protocol.deployment import Deployment, Survey
from pdray.protocol.events import LinkMoved
from pdray.protocol.geometry import Device
from pdray.protocol.shard import Shard
from pdray.protocol.weight_tasks import WeightTask

_BEAT_SECONDS = 0.5

R = TypeVar("R")


class RankCall(NamedTuple):
    number: int | None  # None wants no reply
    method: str  # of `Rank`
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class RankReply(NamedTuple):
    number: int
    value: Any


class Beat(NamedTuple):
    work: float  # what the rank's `WorkMeter` reads
    failure: str | None


class RankActor:
    """Ray starts it and brings it weight tasks. Steps and transfers come over the socket, in the loop's order."""

    def __init__(self, gpu: str | None) -> None:
        tune_for_torch(gpu)
        from pdray.actors.node.rank import Rank  # imports torch, which whoever looks this actor up does not need

        self._rank_class = Rank
        self._sending = threading.Lock()
        self._failure: str | None = None
        self._work_meter: WorkMeter | None = None

    async def survey(self, device: Device) -> Survey:
        from pdray.actors.node.survey import survey

        return await on_new_thread(survey, device)

    async def follow(
        self, node: NodeId, deployment: Deployment, resources: NodeResources, shard: Shard, rendezvous: str
    ) -> tuple[int, str, bytes]:
        """Returns its pid, where the leader must connect (twice), and the key for that."""
        address, key = f"\0pdray-{secrets.token_hex(16)}", secrets.token_bytes(32)
        listener = Listener(address, "AF_UNIX", backlog=2, authkey=key)
        plan = (node, deployment, resources, shard, rendezvous)
        threading.Thread(target=self._run, args=(listener, plan), name="loop", daemon=True).start()
        return os.getpid(), address, key

    async def run_weight_task(self, task: WeightTask[R]) -> R:
        return await on_new_thread(task.run, self._rank.weights)

    def _run(self, listener: Listener, plan: tuple[NodeId, Deployment, NodeResources, Shard, str]) -> None:
        with listener:
            self._leader, lifeline = listener.accept(), listener.accept()
        _die_with(lifeline)
        threading.Thread(target=self._beat, name="beat", daemon=True).start()
        try:
            self._rank = self._rank_class(*plan, self._send)
            self._work_meter = self._rank.work_meter
            while True:
                self._serve(self._leader.recv())
        except Exception as error:
            self._failure = describe_failure(plan[0].name, error)
            threading.Event().wait()  # the controller ends the whole node

    def _serve(self, call: RankCall) -> None:
        value = getattr(self._rank, call.method)(*call.arguments, **call.keywords)
        if call.number is None:
            return
        if isinstance(value, Future):
            value.add_done_callback(partial(self._reply_when_done, call.number))
        else:
            self._send(RankReply(call.number, value))

    def _reply_when_done(self, number: int, future: Future[Any]) -> None:
        self._send(RankReply(number, future.result()))

    def _beat(self) -> None:
        while True:
            self._send(Beat(self._work_meter.read() if self._work_meter else 0.0, self._failure))
            time.sleep(_BEAT_SECONDS)

    def _send(self, message: RankReply | Beat | LinkMoved) -> None:
        with self._sending:
            self._leader.send(message)


def _die_with(lifeline: Connection) -> None:
    """Has the kernel kill this process, even a stopped one, as the other end closes.

    Peers reuse the pages promised to a node once its leader is dead, so no rank may outlive that.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
