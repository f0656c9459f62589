"""Launches the engine that verl's configuration describes."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pdray
from pdray.client.engine import Engine
from pdray.protocol.errors import SettingsError

_PLACED = "verl's workers decide where the engine runs"
_VERLS_OWN = {
    **dict.fromkeys(("address", "placement_group", "gpus", "gpu_ids", "device"), _PLACED),
    **{f"{role}_{what}": _PLACED for role in ("prefill", "decode") for what in ("labels", "resources")},
    **dict.fromkeys(("model", "revision"), "set actor_rollout_ref.model.path"),
    "load_weights": "set load_format",
    "start_asleep": "set free_cache_engine",
    "weight_version": "the versions are verl's steps",
    "name": "each replica has an engine of its own",
    "config": "give each setting by its name",
}


def launch_settings(config: Any, device: str, gpu_ids: Sequence[str], *, is_shared: bool) -> dict[str, Any]:
    """For one replica, whose workers hold `gpu_ids`. `is_shared` says that they also train."""
    given = config.engine_kwargs.get("pdray") or {}
    for name in _VERLS_OWN.keys() & given.keys():
        raise SettingsError(f"engine_kwargs.pdray cannot hold {name!r}: {_VERLS_OWN[name]}")
    if device not in ("cuda", "cpu"):
        raise SettingsError(f"pdray runs on cuda or cpu, but verl's platform is {device}")
    alone = None if is_shared else config.standalone_gpu_memory_utilization
    on_gpus = {"gpu_ids": list(gpu_ids), "memory_fraction": alone or config.gpu_memory_utilization}
    return {
        "device": device,
        **(on_gpus if device == "cuda" else {}),
        "prefill": 0,
        "decode": 1 if config.expert_parallel_size > 1 else config.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "dp_attention": config.expert_parallel_size,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "context_length": config.max_model_len,
        "chunk_tokens": config.max_num_batched_tokens,
        "max_running_requests": config.max_num_seqs,
        "served_model_name": config.prometheus.served_model_name,
        "load_weights": config.load_format != "dummy",
        "start_asleep": is_shared and config.free_cache_engine,
        **given,
    }


def launch(model: Any, settings: Mapping[str, Any]) -> Engine:
    """Without weights, it takes the config from memory, where verl has applied `override_config`."""
    if settings["load_weights"]:
        return pdray.launch(model.local_path, **settings)
    with tempfile.TemporaryDirectory(prefix="pdray-verl-") as folder:
        model.hf_config.save_pretrained(folder)
        model.tokenizer.save_pretrained(folder)
        if model.generation_config is not None:  # it may name more end tokens
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        return pdray.launch(folder, **settings)
