"""The trainers' process groups that this engine has joined."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable
from typing import get_args

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.actors.node.actor import NodeActor
from pdray.protocol.cluster import Role
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import EngineUnavailableError, WeightUpdateError, quote
from pdray.protocol.updates import Broadcast, TrainerGroup
from pdray.runtime.directory import parts_of
from pdray.runtime.remote import Remote, creator

_MAX_GROUPS = 64


class ReceiverActor:
    """Imports torch only in its own process, so that the controller stays small."""

    def join(self, deployment: Deployment, group: TrainerGroup, gpu: str | None) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
        # Both ends of a group must agree on this, and the trainers that broadcast set it as SGLang does.
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        from pdray.actors.weights.receiver import Receiver

        self._receiver = Receiver(deployment, group)
        self._receiver.join()

    def receive(self, broadcast: Broadcast) -> None:
        self._receiver.receive(broadcast)


class Groups:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._receivers: dict[str, Remote[ReceiverActor]] = {}

    async def join(self, group: TrainerGroup) -> None:
        """A group of the same name, which a trainer that died may have left, is replaced."""
        if group.backend == "nccl" and self._deployment.device != "cuda":
            raise WeightUpdateError("backend 'nccl' needs an engine on GPUs; use 'gloo'")
        # It borrows a node's GPU, as the nodes may have reserved every one.
        ray_node, gpu = await self._place_of_any_node()
        if group.name in self._receivers:
            await self.leave(group.name)
        if len(self._receivers) == _MAX_GROUPS:
            raise WeightUpdateError(f"the engine is in {_MAX_GROUPS} groups, which is the limit; destroy one")
        beside_node = NodeAffinitySchedulingStrategy(ray_node, soft=gpu is None and not self._deployment.loopback)
        receiver = creator(ReceiverActor, num_cpus=0, scheduling_strategy=beside_node)()
        self._receivers[group.name] = receiver
        try:
            await _call(group.name, receiver.send(ReceiverActor.join, self._deployment, group, gpu))
        except WeightUpdateError:
            if self._receivers.get(group.name) is receiver:
                await self.leave(group.name)
            raise

    async def receive(self, name: str, broadcast: Broadcast) -> None:
        await _call(name, self._receiver(name).send(ReceiverActor.receive, broadcast))

    async def leave(self, name: str) -> None:
        ray.kill(self._receiver(name).handle)
        del self._receivers[name]

    async def _place_of_any_node(self) -> tuple[str, str | None]:
        """Nodes move and leave, so a GPU that one had at launch may now be another engine's."""
        engine, device = self._deployment.name, self._deployment.device
        for part in sorted(parts_of(engine)):  # so that a trainer can know which GPU to avoid
            if part.startswith(get_args(Role)):
                with contextlib.suppress(RayError, TimeoutError, EngineUnavailableError):
                    call = Remote[NodeActor].find(engine, part).call(NodeActor.place)
                    ray_node, gpu = await asyncio.wait_for(call, self._deployment.settings.node_timeout)
                    return ray_node, gpu if device == "cuda" else None
        raise WeightUpdateError("no node answers, so the engine cannot join a group")

    def _receiver(self, name: str) -> Remote[ReceiverActor]:
        if name not in self._receivers:
            raise WeightUpdateError(f"the engine is in no group named {quote(name)}; init the group first")
        return self._receivers[name]


async def _call(group: str, call: Awaitable[None]) -> None:
    try:
        await call
    except RayTaskError as error:
        prefix = "" if isinstance(error.cause, WeightUpdateError) else f"group {quote(group)}: "
        raise WeightUpdateError(f"{prefix}{error.cause}") from None
    except RayError:
        raise WeightUpdateError(f"the receiver of group {quote(group)} has gone; init the group again") from None
