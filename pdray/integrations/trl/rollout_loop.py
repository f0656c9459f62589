"""The async trainer's rollout process, as a client of pdray."""

import asyncio
import dataclasses
import random
from typing import Any

from trl.trainer import async_grpo_trainer

import pdray
from pdray.integrations.trl.options import first_filter, sampling_params
from pdray.integrations.trl.results import require_finished


class AsyncRolloutLoop(async_grpo_trainer.AsyncRolloutLoop):
    """Subclass this in place of TRL's own. Its hooks may use `engine`."""

    def __init__(self, *arguments: Any, engine_name: str, ray_address: str | None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._sampling = sampling_params(self.config, {"stop_token_ids": list(self.eos_token_ids)})
        self.engine = pdray.connect(engine_name, address=ray_address)

    async def generate_one_turn(self, prompt_ids: list[int]) -> Any:
        results = await self.engine.aio.generate(
            prompt_ids,
            dataclasses.replace(self._sampling, sampling_seed=random.getrandbits(63)),
            top_logprobs_num=self.num_sampler_logprobs,
            return_sampling_mask=first_filter(self._sampling) is not None,
            timeout=self.config.vllm_server_timeout,
            wait_for_room=True,
        )
        (result,) = require_finished(results)
        mixed = self._rates["rollout/mixed_version_frac"]
        mixed[0] += len(result.weight_versions) > 1
        mixed[1] += 1
        likeliest = None
        if self.num_sampler_logprobs:
            likeliest = [{token: logprob for logprob, token in score.top} for score in result.output_scores or ()]
        masks = None if result.sampling_mask is None else list(result.sampling_mask)
        return async_grpo_trainer.TurnRecord(
            prompt_ids, result.token_ids, result.logprobs, output_sampling_mask=masks, output_sampler_logprobs=likeliest
        )

    def _run(self) -> None:
        with self.engine:
            super()._run()

    async def _check_sampling_replay(self) -> None:
        """pdray can always return sampling masks, and its logprobs always follow the temperature."""

    async def _init_kv_cap(self) -> None:
        """pdray admits what its KV pools can hold and queues the rest, so `max_concurrent_rollouts` is the one cap."""

    async def _control_loop(self, stop_event: asyncio.Event) -> None:
        """TRL's resizes that cap from vLLM's metrics."""
