"""Finds an engine's parts in the Ray cluster."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray.experimental import internal_kv

from pdray.protocol.deployment import CONTROLLER, NAMESPACE, actor_name
from pdray.protocol.errors import EngineUnavailableError, quote


def find_actor(engine: str, part: str) -> Any:
    try:
        return ray.get_actor(actor_name(engine, part), namespace=NAMESPACE)
    except ValueError:
        raise EngineUnavailableError(f"no engine named {quote(engine)} is running") from None


def actor_names() -> list[tuple[str, str]]:
    """Each actor's engine, and its part in it."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    names = [actor["name"].partition("/") for actor in actors if actor["namespace"] == NAMESPACE]
    return sorted((engine, part) for engine, _, part in names)


def engine_names() -> list[str]:
    return [engine for engine, part in actor_names() if part == CONTROLLER]


@contextlib.contextmanager
def published_tokenizer(engine: str, tokenizer_json: str | None) -> Iterator[None]:
    """Clients on any host get the tokenizer from Ray, and need neither the model's folder nor transformers."""
    key = actor_name(engine, "tokenizer")
    internal_kv._internal_kv_put(key, tokenizer_json or "", namespace=NAMESPACE)
    try:
        yield
    finally:
        if ray.is_initialized():
            internal_kv._internal_kv_del(key, namespace=NAMESPACE)


def find_tokenizer(engine: str) -> str | None:
    stored = internal_kv._internal_kv_get(actor_name(engine, "tokenizer"), namespace=NAMESPACE)
    return stored.decode() if stored else None
