"""TRL's `AsyncGRPOTrainer`, on rollouts from pdray."""

import time
from collections.abc import Iterable, Mapping
from typing import Any
from unittest.mock import patch

import ray
import trl
from torch import Tensor
from trl.trainer import async_grpo_trainer

from pdray.client.engine import Engine
from pdray.integrations.trl import options
from pdray.integrations.trl.engines import EngineSource, open_engine
from pdray.integrations.trl.processes import send_from_main
from pdray.integrations.trl.rollout_loop import AsyncRolloutLoop
from pdray.protocol.errors import SettingsError
from pdray.runtime import local_engines

_SHARED_MEMORY_FRACTION = 0.3  # what `GRPOConfig` gives an engine on the trainer's GPUs


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):
    """Takes TRL's arguments, and either an `engine` to use or `engine_settings` to launch one with.

    With neither, it connects to `pdray serve` at `vllm_server_base_url`.
    The attribute `engine` is the handle in the main process, and None in the others.
    """

    loop_cls = AsyncRolloutLoop
    model_version: int

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *arguments: Any,
        engine: Engine | None = None,
        engine_settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if not issubclass(self.loop_cls, AsyncRolloutLoop):
            raise SettingsError(
                f"loop_cls must derive from pdray.integrations.trl.AsyncRolloutLoop, but {self.loop_cls.__name__} "
                "does not, so it would look for vLLM"
            )
        if args is not None:
            options.check_async_grpo(args)
        with patch.object(async_grpo_trainer, "WeightTransferClient", lambda **_: None):  # it imports vLLM
            super().__init__(model, reward_funcs, args, *arguments, **keywords)
        options.check_trainer(self)

        source = EngineSource(engine, engine_settings, self.args.vllm_server_base_url)
        opened = open_engine(self, source, {"memory_fraction": _SHARED_MEMORY_FRACTION})
        self.engine = opened.handle
        if self.args.token_budget is None:
            self.args.token_budget = opened.max_tokens
        if self.engine is not None:
            self.engine.wake_up()
            is_private = self.engine.name in local_engines.addresses()
            address = None if is_private else ray.get_runtime_context().gcs_address
            self.rollout_worker._loop_kwargs |= {"engine_name": self.engine.name, "ray_address": address}

    def _init_lora_sync(self, model: Any) -> bool:
        """pdray serves no adapters, so TRL merges them into the weights."""
        return False

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended. Unlike TRL, it sends with no pause in force."""
        self.accelerator.wait_for_everyone()
        barrier_ended = time.time()
        send_from_main(self.accelerator, self._streaming_iter(), self._update)
        return t0, barrier_ended, time.time()

    def _update(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert self.engine is not None
        self.engine.update_weights(named_tensors, weight_version=self.model_version + 1, mode="in_place")
        # Only now, so that no group counts as fresher than the weights that began it.
        self.model_version += 1
        self.rollout_worker.update_model_version(self.model_version)
