"""Finds an engine's parts in the Ray cluster."""

import contextlib
import secrets
from typing import Any, TypeVar

import msgspec
import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from pdray.protocol.deployment import NAMESPACE, actor_name
from pdray.protocol.errors import EngineUnavailableError, LaunchError, quote
from pdray.runtime.ray_driver import is_connected

T = TypeVar("T")

_HEAD_TIMEOUT = 60.0  # what Ray allows its own look-ups


def find_actor(engine: str, part: str) -> Any:
    # The assertion fails as a job ends: Ray drops its classes before its actors' names.
    with contextlib.suppress(ValueError, AssertionError):
        if is_connected():
            return ray.get_actor(actor_name(engine, part), namespace=NAMESPACE)
    raise EngineUnavailableError(f"no engine named {quote(engine)} is running")


def actor_names() -> list[tuple[str, str]]:
    """Each actor's engine, and its part in it."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True) if is_connected() else []
    names = [actor["name"].partition("/") for actor in actors if actor["namespace"] == NAMESPACE]
    return sorted((engine, part) for engine, _, part in names)


def parts_of(engine: str) -> list[str]:
    return [part for name, part in actor_names() if name == engine]


def new_name() -> str:
    return f"pdray-{secrets.token_hex(3)}"


def require_unused(engine: str, besides: str | None = None) -> None:
    if set(parts_of(engine)) - {besides}:
        raise LaunchError(f"an engine named {engine!r} is already running; choose another name")


def store(engine: str, key: str, value: object) -> None:
    """Keeps a value with Ray's head, which outlives every actor."""
    internal_kv._internal_kv_put(actor_name(engine, key), msgspec.msgpack.encode(value), namespace=NAMESPACE)


def load(engine: str, key: str, shape: type[T]) -> T | None:
    if not is_connected():
        return None
    try:
        head = internal_kv.internal_kv_get_gcs_client()
        stored = head.internal_kv_get(actor_name(engine, key).encode(), NAMESPACE.encode(), _HEAD_TIMEOUT)
    except RayError as error:
        raise EngineUnavailableError(f"Ray's head does not answer: {error}") from None
    return None if stored is None else msgspec.msgpack.decode(stored, type=shape)


def clear(engine: str) -> None:
    if is_connected():
        internal_kv._internal_kv_del(actor_name(engine, ""), del_by_prefix=True, namespace=NAMESPACE)
