"""Refuses, by name, the options of verl's that pdray cannot honour."""

from typing import Any

import verl
from verl.workers.config import RolloutConfig

from pdray.protocol.errors import SettingsError, quote

SERIES = "0.9"
_LOAD_FORMATS = ("dummy", "auto", "hf", "safetensors")
_ONLY_DEFAULT = {
    "pipeline_model_parallel_size": "it has no pipeline parallelism",
    "full_determinism": "its requests take their seeds as they arrive; see engine_kwargs.pdray.deterministic",
    "enforce_eager": "it has no switch for CUDA graphs",
    "cudagraph_capture_sizes": "it chooses the sizes of its CUDA graphs",
    "enable_chunked_prefill": "it always prefills in chunks of max_num_batched_tokens",
    "scheduling_policy": "the plug-in passes on no priorities",
    "quantization_config_file": "it quantises only as quantization=fp8 does",
    "limit_images": "it reads only text",
    "sglang_engine_mode": "that is SGLang's option",
    "server": "that is TensorRT-LLM's option",
    "over_sample_rate": "verl does not act on it",
    "repetition_penalty": "verl's agent loops replace it with 1",
    "do_sample": "verl's agent loops do not read it; set temperature=0",
}


def require_supported_verl() -> None:
    if not verl.__version__.startswith(f"{SERIES}."):
        raise SettingsError(
            f"pdray needs verl {SERIES}, not {verl.__version__}, as verl's calls to an engine change between "
            "releases; run `pip install 'pdray[verl]'`"
        )


def check_rollout(config: Any) -> None:
    defaults = RolloutConfig(name="pdray")
    for option, reason in _ONLY_DEFAULT.items():
        _refuse(config[option] != defaults[option], f"{option}={quote(config[option])}", reason)
    for engine, settings in config.engine_kwargs.items():
        is_set = engine != "pdray" and any(value is not None for value in (settings or {}).values())
        _refuse(is_set, f"engine_kwargs.{engine}", "those are another engine's; pdray's go in engine_kwargs.pdray")
    _refuse(
        config.load_format not in _LOAD_FORMATS,
        f"load_format={quote(config.load_format)}",
        f"it takes {', '.join(_LOAD_FORMATS)}",
    )
    _refuse(
        config.expert_parallel_size > 1 and config.tensor_model_parallel_size > 1,
        "expert_parallel_size",
        "it needs tensor_model_parallel_size=1, and a data_parallel_size of the same number",
    )
    _refuse(
        config.free_cache_engine and not config.enable_sleep_mode,
        "enable_sleep_mode=False",
        "free_cache_engine needs sleep; set that to False too",
    )
    _refuse(
        config.prometheus.enable and (config.engine_kwargs.get("pdray") or {}).get("port") is None,
        "prometheus.enable",
        "it serves HTTP only with +actor_rollout_ref.rollout.engine_kwargs.pdray.port=0",
    )
    _refuse(config.profiler and config.profiler.enable, "profiler.enable", "it has no profiler; set that to False")
    _refuse(config.mtp and config.mtp.enable and config.mtp.enable_rollout, "mtp.enable_rollout", "it does not draft")
    _refuse(config.qat and config.qat.get("enable"), "qat.enable", "it has no 4-bit weights")
    _refuse(config.agent.custom_async_server.path, "agent.custom_async_server", "verl does not act on it")
    _refuse(
        config.checkpoint_engine.backend == "delta_sharded",
        "checkpoint_engine.backend=delta_sharded",
        "it takes only whole tensors",
    )
    if config.calculate_log_probs:
        _check_logprobs(config)


def check_model(config: Any, model: Any) -> None:
    has_adapter = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path
    if has_adapter and not model.lora.get("merge"):
        raise SettingsError(
            "pdray takes LoRA from verl only as merged weights; set actor_rollout_ref.model.lora.merge=True"
        )
    _refuse(
        config.enable_rollout_routing_replay and not getattr(model.hf_config.get_text_config(), "num_experts", 0),
        "enable_rollout_routing_replay",
        "this model has no experts",
    )
    is_altered = {model.hf_config_path, model.tokenizer_path} != {model.path}
    _refuse(
        config.load_format != "dummy" and (is_altered or model.override_config.keys() - {"attn_implementation"}),
        f"load_format={config.load_format}",
        "that reads model.path alone, without override_config, hf_config_path or tokenizer_path; use dummy",
    )


def _check_logprobs(config: Any) -> None:
    """pdray's come after the temperature and before the filters."""
    is_same = {
        None: True,
        "processed_logprobs": config.top_k <= 0 and config.top_p == 1,
        "raw_logprobs": config.temperature in (0, 1),
    }
    _refuse(
        not is_same.get(config.logprobs_mode),
        f"logprobs_mode={config.logprobs_mode}",
        f"its logprobs come after temperature={config.temperature}, and before top_k={config.top_k} and "
        f"top_p={config.top_p}; set logprobs_mode=null to take those, or calculate_log_probs=False",
    )


def _refuse(is_set: object, option: str, reason: str) -> None:
    if is_set:
        raise SettingsError(f"pdray cannot be used with actor_rollout_ref.rollout.{option}: {reason}")
