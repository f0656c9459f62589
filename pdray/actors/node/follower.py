"""The leading rank's handle on one of its node's further ranks."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Client
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pdray.actors.node.rank_actor import Beat, RankActor, RankCall, RankReply
from pdray.protocol.cluster import NodeId, NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import LaunchError
from pdray.protocol.events import LinkMoved
from pdray.protocol.shard import Shard
from pdray.runtime.environment import on_this_host
from pdray.runtime.remote import creator

if TYPE_CHECKING:
    from pdray.actors.node.rank import Rank

_START_TIMEOUT = 120.0

P = ParamSpec("P")
R = TypeVar("R")
RankMethod = Callable[Concatenate["Rank", P], R]


class Follower:
    """The leader owns the actor and it never restarts, so each incarnation of a node has ranks of its own."""

    def __init__(self, shard: Shard, gpu: str | None) -> None:
        self.shard = shard
        self.pid = 0
        self.work = 0.0
        self.failure: str | None = None
        self.is_silent = False
        self._numbers = itertools.count()
        self._replies: dict[int, Future[Any]] = {}
        place: dict[str, Any] = {"scheduling_strategy": on_this_host()}
        if gpu is None:
            group = ray.util.get_current_placement_group()
            assert group is not None
            place["num_gpus"] = group.bundle_specs[shard.rank].get("GPU", 0)
            place["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, shard.rank)
        self.remote = creator(RankActor, num_cpus=0, enable_task_events=False, **place)(gpu)

    def start(
        self,
        node: NodeId,
        deployment: Deployment,
        resources: NodeResources,
        rendezvous: str,
        post: Callable[[LinkMoved], None],
    ) -> None:
        following = self.remote.send(RankActor.follow, node, deployment, resources, self.shard, rendezvous)
        try:
            self.pid, address, key = following.future().result(_START_TIMEOUT)  # ray.get warns, on any thread
        except TimeoutError:
            raise LaunchError(f"Ray did not start rank {self.shard.rank} within {_START_TIMEOUT:g} s") from None
        self._socket, self._lifeline = (Client(address, "AF_UNIX", authkey=key) for _ in range(2))
        patience = deployment.settings.node_timeout
        threading.Thread(
            target=self._listen, args=(patience, post), name=f"rank-{self.shard.rank}", daemon=True
        ).start()

    def tell(self, method: RankMethod[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
        self._socket.send(RankCall(None, method.__name__, arguments, keywords))

    def ask(self, method: RankMethod[P, R], *arguments: P.args, **keywords: P.kwargs) -> Future[R]:
        """A rank that is lost never answers. The node reports that, and is replaced."""
        number = next(self._numbers)
        reply = self._replies[number] = Future()
        self._socket.send(RankCall(number, method.__name__, arguments, keywords))
        return reply

    def begin(self, method: RankMethod[P, Future[R]], *arguments: P.args, **keywords: P.kwargs) -> Future[R]:
        """The rank answers when the future that the method returns is done."""
        return cast(Future[R], self.ask(method, *arguments, **keywords))

    def _listen(self, patience: float, post: Callable[[LinkMoved], None]) -> None:
        is_starting = True
        try:
            while True:
                if is_starting and not self._socket.poll(_START_TIMEOUT):  # the leader may be in a collective with it
                    self.failure = f"silent for over {_START_TIMEOUT:g} s while starting"
                self.is_silent = not self._socket.poll(patience)
                match self._socket.recv():
                    case RankReply(number, value):
                        is_starting = False
                        self._replies.pop(number).set_result(value)
                    case Beat(work, failure):
                        self.work, self.failure = work, failure
                    case LinkMoved() as event:
                        post(event)
        except (EOFError, OSError):
            self.failure = "its process has gone"
