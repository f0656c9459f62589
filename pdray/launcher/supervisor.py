"""The launching process's part in a running engine: it owns every actor, so it alone adds or removes one."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import ray
from msgspec.structs import replace
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from pdray.actors.node.actor import DecodeActor, NodeActor, PrefillActor
from pdray.client.control import ControllerClient
from pdray.launcher.colocation import Colocation
from pdray.launcher.placement import PlacementGroups
from pdray.policies.resources import divide, ranks_by_host, redivide_cores
from pdray.protocol.cluster import NodeResources, Role
from pdray.protocol.deployment import NAMESPACE, Survey, actor_name
from pdray.protocol.errors import LaunchError, PdrayError
from pdray.protocol.geometry import Device
from pdray.protocol.settings import Settings
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.environment import runtime_env
from pdray.runtime.ray_driver import is_connected
from pdray.runtime.remote import Remote, creator

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")

_START_TIMEOUT = 180.0
_CONTROLLER_TIMEOUT = 30.0


class Supervisor:
    def __init__(self, engine: str, settings: Settings, colocation: Colocation | None, *, loopback: bool) -> None:
        self._engine, self._settings = engine, settings
        self._actors: dict[str, Remote[Any]] = {}
        self._runtime_env = runtime_env(loopback=loopback)
        # A name is never used twice, as the cluster remembers which have gone.
        self._numbers = {"prefill": itertools.count(), "decode": itertools.count()}
        self._surveys: dict[str, Survey] = {}
        self._node_resources: dict[str, NodeResources] = {}
        self._scaler = ThreadPoolExecutor(1, thread_name_prefix="pdray-scale")  # apart, so that the watch goes on
        self._closed = threading.Event()
        only_host = ray.get_runtime_context().get_node_id() if loopback else None
        may_grow = settings.address is not None
        self._placement = colocation or PlacementGroups(self._closed, may_grow=may_grow, only_host=only_host)
        self._thread: threading.Thread | None = None

    def creator(self, actor_class: Callable[P, A], part: str, **options: object) -> Callable[P, Remote[A]]:
        """The class's constructor, made to start this part of the engine."""
        defaults = {
            "name": actor_name(self._engine, part),
            "namespace": NAMESPACE,
            "num_cpus": 0,  # so that the program's own Ray tasks still run
            "max_restarts": -1,
            "max_concurrency": 100_000,  # every client keeps a poll open
            "runtime_env": self._runtime_env,
            "enable_task_events": False,
        }

        def create(*arguments: P.args, **keywords: P.kwargs) -> Remote[A]:
            actor = self._actors[part] = creator(actor_class, **defaults | options)(*arguments, **keywords)
            return actor

        return create

    def add_nodes(
        self, roles: list[Role], device: Device, gpus: int | None = None
    ) -> tuple[dict[str, NodeResources], list[Survey]]:
        """Places nodes, and divides the hardware that they find among them."""
        names = {f"{role}-{next(self._numbers[role])}": role for role in roles}
        demands = {name: self._settings.demand(role) for name, role in names.items()}
        self._placement.add(demands, device, gpus, ranks_by_host(self._surveys[name] for name in self._node_resources))
        surveying = []
        for name, role in names.items():
            actor_class: type[NodeActor] = PrefillActor if role == "prefill" else DecodeActor
            shards = self._settings.shards(role)
            create = self.creator(actor_class, name, **self._placement.options(name))
            node = create(self._engine, name, shards, self._placement.gpus(name))
            surveying.append(node.send(NodeActor.survey, device))
        surveys = dict(zip(names, started(*surveying), strict=True))
        self._surveys |= surveys
        node_resources = divide(names, surveys, self._settings.memory_fraction)
        self._node_resources |= node_resources
        return node_resources, list(surveys.values())

    def watch(self, control: ControllerClient) -> None:
        self._thread = threading.Thread(target=self._serve, args=(control,), name="pdray-supervisor", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Returns when this is closed, or the controller has been killed for good."""
        assert self._thread is not None
        self._thread.join()

    def close(self) -> None:
        self._closed.set()
        if is_connected():
            for actor in list(self._actors.values()):
                ray.kill(actor.handle)
        if self._thread and ray.is_initialized():
            self._thread.join(_CONTROLLER_TIMEOUT)  # Ray must not shut down under a call
        if is_connected():
            self._scaler.shutdown(cancel_futures=True)
            self._kill([*self._actors, *self._placement.nodes()])  # any that a scale had just added

    def _serve(self, control: ControllerClient) -> None:
        """Carries out `scale` for any client, and restarts a controller that has stopped answering."""
        misses = 0
        while not self._closed.is_set():
            try:
                wanted = ray.get(control.remote.send(ControllerApi.next_scale), timeout=_CONTROLLER_TIMEOUT / 3)
                misses = 0
                if wanted:
                    self._scaler.submit(self._scale, control, *wanted)
            except GetTimeoutError:
                misses += 1  # counted, so that a stop of this process is not taken for the controller's
                if misses % 3 == 0 and is_connected():
                    ray.kill(control.remote.handle, no_restart=False)
            except ActorDiedError:
                return
            except RayError:
                self._closed.wait(0.2)

    def _scale(self, control: ControllerClient, wish: str, wanted: dict[Role, int | None]) -> None:
        failure = None
        roles: list[Role] = []
        leaving: list[str] = []
        for role, count in wanted.items():
            names = [name for name, resources in self._node_resources.items() if resources.role == role]
            if count is not None:
                roles += [role] * (count - len(names))
                leaving += names[count:]
        try:
            if roles:  # first, so that those that leave are never the last holders of the weights
                self._grow(control, roles)
            if leaving:
                control.get(ControllerApi.drain_nodes, self._node_resources, frozenset(leaving))
                self._remove(control, leaving)
        except Exception as error:  # whatever it is, the caller is waiting to hear
            failure = error if isinstance(error, PdrayError) else LaunchError(f"cannot scale: {error!r}")
        with contextlib.suppress(PdrayError):
            control.get(ControllerApi.finish_scale, wish, failure)

    def _grow(self, control: ControllerClient, roles: list[Role]) -> None:
        info = control.get(ControllerApi.info)
        with self._undone_on_error(control):
            added, _ = self.add_nodes(roles, info.deployment.device)
            # Clients have been told how long a request may be, so a new pool is as large as the smallest.
            self._node_resources |= {
                name: replace(resources, kv_tokens=info.pool_tokens) for name, resources in added.items()
            }
            self._resize(control)
            while control.get(ControllerApi.launch_progress, list(added)) is not None:
                pass

    @contextlib.contextmanager
    def _undone_on_error(self, control: ControllerClient) -> Iterator[None]:
        before = set(self._placement.nodes())
        try:
            yield
        except PdrayError:
            self._remove(control, [name for name in self._placement.nodes() if name not in before])
            raise

    def _remove(self, control: ControllerClient, names: list[str]) -> None:
        self._kill(names)
        self._node_resources = {
            name: resources for name, resources in self._node_resources.items() if name not in names
        }
        self._resize(control)

    def _resize(self, control: ControllerClient) -> None:
        self._node_resources = redivide_cores(self._node_resources, self._surveys)
        control.get(ControllerApi.resize, self._node_resources)

    def _kill(self, names: list[str]) -> None:
        for name in names:
            if actor := self._actors.pop(name, None):
                ray.kill(actor.handle)
            self._placement.remove(name)


def started(*calls: "ray.ObjectRef[R]") -> list[R]:
    """The results of first calls to new actors."""
    try:
        return ray.get(list(calls), timeout=_START_TIMEOUT)
    except RayTaskError as error:
        own = isinstance(error.cause, PdrayError)
        raise LaunchError(str(error.cause) if own else f"an actor could not start: {error.cause!r}") from None
    except GetTimeoutError:
        raise LaunchError(f"Ray did not start the actors within {_START_TIMEOUT:g} s; see `ray status`") from None
    except RayError as error:
        raise LaunchError(f"an actor died as it started: {error}") from None
