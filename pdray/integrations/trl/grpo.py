"""TRL's `GRPOTrainer`, on rollouts from pdray."""

from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import trl
from accelerate.utils import is_peft_model
from trl.trainer import grpo_trainer

from pdray.client.engine import Engine
from pdray.integrations.trl import options
from pdray.integrations.trl.engines import EngineSource, open_engine
from pdray.integrations.trl.generation import PdrayGeneration


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and either an `engine` to use or `engine_settings` to launch one with.

    With neither, `vllm_mode` decides: "colocate" launches an engine, and "server" connects to `pdray serve`.
    The attribute `engine` is the handle in the main process, and None in the others.
    """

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
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = trl.GRPOConfig(f"{name.split('/')[-1]}-GRPO")
        options.check_grpo(args)
        source = EngineSource(engine, engine_settings, _server_url(args))

        # TRL's one hook, `rollout_func`, is given untokenised prompts and leaves the importance correction off.
        args.use_vllm = True
        with (
            patch.object(grpo_trainer, "VLLMGeneration", PdrayGeneration),
            patch.object(grpo_trainer, "is_vllm_available", lambda **_: True),  # or it warns that it has no masks
            patch.object(args, "vllm_mode", "colocate"),
            patch.object(args, "vllm_structured_outputs_regex", None),  # or it demands top_k or top_p beside it
        ):
            super().__init__(model, reward_funcs, args, *arguments, **keywords)
        self.vllm_mode = "server"  # in which every process takes part in each turn of a tool loop
        options.check_trainer(self)
        sampling = options.sampling_params(args, self.vllm_generation.generation_kwargs)
        with_masks = options.needs_masks(args, sampling, has_rollout_func=self.rollout_func is not None)

        defaults = {
            "tp": args.vllm_tensor_parallel_size,
            "memory_fraction": args.vllm_gpu_memory_utilization,
            "context_length": args.vllm_max_model_length,
            "enable_lora": is_peft_model(self.model),
        }
        opened = open_engine(self, source, defaults)
        self.engine, self._max_tokens = opened.handle, opened.max_tokens
        sleeps = args.vllm_enable_sleep_mode or opened.shares_gpus
        self.vllm_generation.return_sampling_mask = with_masks
        self.vllm_generation.attach(opened, sampling, lambda: self.state.global_step, sleeps=sleeps)

    def _generate(self, prompts: list[Any]) -> Any:
        """A whole rollout, so the engine stays awake between the turns of a tool loop."""
        rollout = super()._generate(prompts)
        if self.vllm_generation.sleeps:
            self._last_loaded_step = -1
            self.vllm_generation.sleep()
        return rollout

    def _tool_call_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """TRL drops a tool's result that would overflow the model's context, but the engine's may be shorter."""
        with patch.object(self.model.config.get_text_config(), "max_position_embeddings", self._max_tokens):
            return super()._tool_call_loop(*arguments, **keywords)


def _server_url(args: Any) -> str | None:
    if args.vllm_mode != "server":
        return None
    host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
    return args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"
