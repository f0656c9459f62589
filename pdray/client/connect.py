"""Reaches an engine that another process launched."""

import contextlib
from collections.abc import Collection, Iterator

from pdray.client.engine import Engine
from pdray.client.handle import Handle
from pdray.protocol.deployment import CONTROLLER
from pdray.protocol.errors import EngineUnavailableError, unknown_name
from pdray.runtime import local_engines
from pdray.runtime.directory import actor_names
from pdray.runtime.ray_cluster import ray_cluster
from pdray.runtime.ray_driver import is_connected


def connect(name: str | None = None, *, address: str | None = None) -> Engine:
    """Looks in the Ray cluster that this process is in, else at `address`, else among this user's private ones.

    `name` is needed only if there are several engines. Closing the handle leaves the engine running.
    """
    with contextlib.ExitStack() as stack:
        handle = Handle.open(stack.enter_context(located(name, address)))
        handle.owned.push(stack.pop_all())
        return Engine(handle)


@contextlib.contextmanager
def located(name: str | None, address: str | None, parts: Collection[str] = (CONTROLLER,)) -> Iterator[str]:
    """Joins the cluster of an engine that has one of these parts, and yields the engine's name."""
    is_private = address is None and not is_connected()
    if is_private:
        addresses = local_engines.addresses()
        name = _choose(name, sorted(addresses), "here; for one on a Ray cluster, pass its address")
        address = addresses[name]
    with ray_cluster(address, is_private=is_private):
        names = sorted({engine for engine, part in actor_names() if part in parts})
        yield _choose(name, names, "in this Ray cluster")


def _choose(name: str | None, names: list[str], where: str) -> str:
    if not names:
        raise EngineUnavailableError(f"no engine is running {where}")
    if name is None and len(names) > 1:
        raise EngineUnavailableError(f"several engines are running; pass one of these names: {', '.join(names)}")
    if name is not None and name not in names:
        raise EngineUnavailableError(unknown_name("engine", name, names))
    return name or names[0]
