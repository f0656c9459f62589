"""TRL's `AsyncGRPOTrainer`, on rollouts from pdray."""

import time
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import trl
from accelerate.utils import is_peft_model
from trl.trainer import async_grpo_trainer

from pdray.client.engine import Engine
from pdray.integrations.trl import options
from pdray.integrations.trl.engines import EngineSource, open_engine
from pdray.integrations.trl.processes import on_main
from pdray.integrations.trl.rollout_loop import AsyncRolloutLoop
from pdray.integrations.trl.updates import Updater
from pdray.protocol.errors import SettingsError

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
        with patch.object(async_grpo_trainer, "WeightTransferClient", lambda **_: None):  # it imports vLLM
            super().__init__(model, reward_funcs, args, *arguments, **keywords)
        options.check_trainer(self)

        source = EngineSource(engine, engine_settings, self.args.vllm_server_base_url)
        opened = open_engine(
            self, source, {"memory_fraction": _SHARED_MEMORY_FRACTION, "enable_lora": is_peft_model(self.model)}
        )
        self.engine, self._updater = opened.handle, Updater(self.accelerator, opened)
        if self.args.token_budget is None:
            self.args.token_budget = opened.max_tokens
        if self.engine is not None:
            self.engine.wake_up()
            self.rollout_worker._loop_kwargs |= {"engine_name": opened.name, "ray_address": opened.ray_address}

    def _init_lora_sync(self, model: Any) -> bool:
        """TRL's own way keeps several adapters loaded at once. `Updater` sends the one in its place."""
        return False

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended. Unlike TRL, it sends with no pause in force."""
        self.accelerator.wait_for_everyone()
        barrier_ended = time.time()
        version = on_main(self.accelerator, lambda: self.model_version + 1)  # TRL counts only there
        self._updater.update(self.model, weight_version=version, mode="in_place")
        if self.accelerator.is_main_process:
            # Only now, so that no group counts as fresher than the weights that began it.
            self.model_version = version
            self.rollout_worker.update_model_version(version)
        return t0, barrier_ended, time.time()
