"""Calls to an engine's controller."""

import asyncio
import time
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError

from pdray.protocol.deployment import CONTROLLER
from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.runtime.directory import find_actor
from pdray.runtime.node_channel import with_retries

_RESTART_PATIENCE = 60.0


class ControllerClient:
    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.actor = find_actor(engine, CONTROLLER)

    async def read(self, method: str, timeout: float = 10.0) -> Any:
        """For a method that only reads. It takes no thread, so any number of these hold up nothing else."""
        try:
            return await asyncio.wait_for(with_retries(getattr(self.actor, method).remote), timeout)
        except TimeoutError:
            raise EngineUnavailableError(f"the controller did not answer within {timeout:g} s") from None

    def call(self, method: str, *arguments: object, repeatable: bool = True) -> Any:
        """A `repeatable` call outlasts a restart of the controller."""
        deadline = time.monotonic() + _RESTART_PATIENCE
        while ray.is_initialized():  # otherwise Ray would start a cluster of its own accord
            try:
                return ray.get(getattr(self.actor, method).remote(*arguments))
            except RayTaskError as error:
                if isinstance(error.cause, PdrayError):
                    raise error.cause from None
                raise
            except ActorDiedError:
                break
            except ActorUnavailableError:
                if not repeatable or time.monotonic() > deadline:
                    raise EngineUnavailableError(
                        "the controller was lost during this call, which took effect on all nodes or on none"
                    ) from None
                time.sleep(0.2)
        raise EngineUnavailableError(f"the engine {self.engine!r} has shut down")
