"""Calls to an actor that mypy checks, and that an editor can follow."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import ray
from ray.exceptions import ActorDiedError

from pdray.runtime.directory import find_actor
from pdray.runtime.ray_driver import is_connected

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")

Method = Callable[Concatenate[A, P], Awaitable[R]]


class Remote(Generic[A]):
    """An actor whose class is, or implements, `A`. A call names its method: `remote.call(A.pause, "abort")`."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    @classmethod
    def find(cls, engine: str, part: str) -> "Remote[A]":
        return cls(find_actor(engine, part))

    def call(self, method: Method[A, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> "asyncio.Future[R]":
        """Starts the call at once, so calls reach the actor in the order in which they were made."""
        return asyncio.wrap_future(self.send(method, *arguments, **keywords).future())

    def get(self, method: Method[A, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Blocks this thread until the actor answers."""
        result: R = self.send(method, *arguments, **keywords).future().result()  # ray.get warns in an async actor
        return result

    @overload
    def send(self, method: Method[A, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> "ray.ObjectRef[R]": ...

    @overload
    def send(
        self, method: Callable[Concatenate[A, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> "ray.ObjectRef[R]": ...

    def send(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if not is_connected():
            raise ActorDiedError()
        return getattr(self.handle, method.__name__).remote(*arguments, **keywords)


def creator(actor_class: Callable[P, A], **options: object) -> Callable[P, Remote[A]]:
    """The class's constructor, made to start an actor with these options of Ray's."""
    remote_class: Any = ray.remote(actor_class)

    def create(*arguments: P.args, **keywords: P.kwargs) -> Remote[A]:
        return Remote(remote_class.options(**options).remote(*arguments, **keywords))

    return create
