"""Calls to an actor that mypy checks, and that an editor can follow."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray

from pdray.runtime.directory import find_actor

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

    def send(self, method: Method[A, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> "ray.ObjectRef[R]":
        reference: ray.ObjectRef[R] = getattr(self.handle, method.__name__).remote(*arguments, **keywords)
        return reference
