"""What each of verl's workers calls to send weights to its replica's engine."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

import ray
from torch import Tensor
from verl.workers.rollout.base import BaseRollout

from pdray.client.engine import Engine
from pdray.integrations.verl import options
from pdray.integrations.verl.server import server_name
from pdray.protocol.errors import WeightUpdateError

Named = tuple[str, Tensor]


class PdrayAdapter(BaseRollout):
    """Every worker makes each call, and is given whole tensors. The first of a replica's workers acts for them all."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        options.require_supported_verl()
        super().__init__(config, model_config, device_mesh)
        options.check_rollout(self.config)
        num_workers = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        index, place = divmod(int(os.environ["RANK"]), num_workers)
        self.replica_rank = index if replica_rank is None else replica_rank
        self.is_leader_rank = place == 0
        self._found: Engine | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await (await self._engine()).aio.wake_up(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server().sleep.remote()

    async def update_weights(
        self,
        weights: Iterator[Named] | AsyncIterator[Named],
        wire_format: str = "named_tensors",
        *,
        global_steps: int | None = None,
        **_: object,  # about LoRA adapters, which the launch has refused
    ) -> None:
        """Making each tensor is a collective, so every worker goes to the end, even if the update fails."""
        if wire_format != "named_tensors":
            raise WeightUpdateError(f"pdray takes whole named tensors, but this checkpoint engine sends {wire_format}")
        try:
            if self.is_leader_rank:
                await self._send(weights, global_steps)
        finally:
            if isinstance(weights, AsyncIterator):
                async for _item in weights:
                    pass
            else:
                for _item in weights:
                    pass

    async def _send(self, weights: Iterator[Named] | AsyncIterator[Named], step: int | None) -> None:
        engine = await self._engine()
        if isinstance(weights, AsyncIterator):
            await engine.aio.update_weights(_pulled(weights, asyncio.get_running_loop()), step)
        else:  # it blocks, so that the trainer gathers on the thread that has its CUDA device
            engine.update_weights(weights, step)

    async def _engine(self) -> Engine:
        """verl builds its adapters before it launches any server."""
        self._found = self._found or await self._server().engine.remote()
        return self._found

    def _server(self) -> Any:
        return ray.get_actor(server_name(self.replica_rank))


def _pulled(weights: AsyncIterator[Named], loop: asyncio.AbstractEventLoop) -> Iterator[Named]:
    """For another thread. It reads no tensor ahead, as verl receives later ones into the same buffers."""

    async def pull() -> Named | None:
        return await anext(weights, None)

    while item := asyncio.run_coroutine_threadsafe(pull(), loop).result():
        yield item
