"""The actor that owns a replica's engine, and answers verl's calls to it."""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import TokenOutput

from pdray.client.aio import AsyncEngine
from pdray.client.engine import Engine
from pdray.integrations.verl import launching, options
from pdray.integrations.verl.samples import require_text, sampling_for, step_of, token_output
from pdray.launcher.activity_log import logging_activity
from pdray.protocol.errors import EngineUnavailableError

Gate = Literal["open", "waiting", "rejecting"]


def server_name(replica_rank: int) -> str:
    """In the Ray namespace of verl's job, so that two jobs on one cluster do not meet."""
    return f"pdray_server_{replica_rank}"


class PdrayServer:
    def __init__(self, config: Any, replica_rank: int, *, is_shared: bool) -> None:
        self._config, self._is_shared = config, is_shared
        self._seeds = random.Random(f"{config.seed}/{replica_rank}")
        self._gate: Gate = "open"
        self._gate_moved = asyncio.Condition()
        self._num_aborts = 0
        self._lasting = contextlib.ExitStack()  # for as long as this process lives

    async def launch(self, model_config: Any, settings: Mapping[str, Any]) -> str:
        """Returns the HTTP address, or else the engine's name: verl's router needs only a key."""
        model = omega_conf_to_dataclass(model_config, dataclass_type=HFModelConfig)
        options.check_model(self._config, model)
        self._engine = await asyncio.to_thread(launching.launch, model, settings)
        if not self._config.disable_log_stats:
            self._lasting.enter_context(logging_activity(self._engine))
        return urlsplit(self._engine.url).netloc if self._engine.url else self._engine.name

    async def engine(self) -> Engine:
        return self._engine

    @property
    def _aio(self) -> AsyncEngine:
        return self._engine.aio

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: Mapping[str, Any], **media: object
    ) -> TokenOutput:
        require_text(media)
        params = sampling_for(self._config, len(prompt_ids), sampling_params, self._seeds.getrandbits(63))
        async with self._gate_moved:
            await self._gate_moved.wait_for(lambda: self._gate != "waiting")
        if self._gate == "rejecting":
            return await self._aborted_at_once()
        # Nothing is awaited between the gate and the call, so any later abort reaches this request.
        num_aborts = self._num_aborts
        (result,) = await self._aio.generate(
            prompt_ids,
            params,
            rid=request_id,
            wait_for_room=True,
            cache_salt=None if self._config.enable_prefix_caching else secrets.token_hex(16),
            return_routed_experts=self._config.enable_rollout_routing_replay,
        )
        if result.finish_reason and result.finish_reason.type == "abort":
            if num_aborts == self._num_aborts:  # verl's synchronous trainer would take it for a whole answer
                raise EngineUnavailableError(f"a rollout was aborted, but not by verl: {result.finish_reason.message}")
            if not result.token_ids:
                return await self._aborted_at_once()
        return token_output(result, with_logprobs=bool(sampling_params.get("logprobs")))

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Until the resume, later requests wait, or with `reject_request` return as aborted to go elsewhere."""
        await self._move_gate("rejecting" if reject_request else "waiting")
        self._num_aborts += 1
        await self._aio.pause_generation("abort")

    async def resume_generation(self) -> None:
        await self._aio.continue_generation()
        await self._move_gate("open")

    async def sleep(self) -> None:
        if self._is_shared:
            await self._free_memory()

    async def wake_up(self) -> None:
        await self._aio.wake_up()

    async def release_kv_cache(self) -> None:
        """A full update follows. With the weights dropped too, it goes straight into their place."""
        await self._free_memory()
        await self._aio.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self._aio.wake_up(["kv_cache"])

    async def clear_kv_cache(self) -> None:
        await self._aio.flush_cache()

    async def start_profile(self, **_: object) -> None:
        """verl calls this when any role is profiled. The rollout's own `profiler.enable` is refused."""

    async def stop_profile(self) -> None:
        """Like `start_profile`."""

    async def _free_memory(self) -> None:
        if self._config.free_cache_engine:
            self._num_aborts += 1
            await self._aio.sleep(level=2, mode="abort")

    async def _move_gate(self, gate: Gate) -> None:
        async with self._gate_moved:
            self._gate = gate
            self._gate_moved.notify_all()

    async def _aborted_at_once(self) -> TokenOutput:
        step = step_of(await self._aio.weight_version)
        return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": step})
