"""The controller's coroutines, which need no event loop and so run alike in the simulator."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pdray.protocol.errors import PdrayError

T = TypeVar("T")

Steps = Generator[None, None, T]
"""Code that yields whenever it must wait for a report, a reply or time."""


@dataclass(eq=False)
class Operation(Generic[T]):
    steps: Steps[T]
    done: bool = False
    error: PdrayError | None = None
    _value: T = field(init=False)

    def step(self) -> bool:
        """Runs it until it waits or ends, and returns whether it has ended."""
        if not self.done:
            try:
                next(self.steps)
            except StopIteration as end:
                self.done, self._value = True, end.value
            except PdrayError as error:
                self.done, self.error = True, error
        return self.done

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._value

    def wait(self) -> Steps[T]:
        """For an operation that something else steps."""
        while not self.done:
            yield
        return self.result()
