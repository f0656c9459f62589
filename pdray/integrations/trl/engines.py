"""Finds or launches the engine for a trainer."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import ray
from accelerate.utils import gather_object

import pdray
from pdray.client.engine import Engine
from pdray.integrations.trl.processes import on_main
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import EngineUnavailableError, SettingsError, quote
from pdray.protocol.model_spec import ModelSpec
from pdray.runtime import local_engines

logger = logging.getLogger(__name__)

_PLACING = {"address", "placement_group", "gpus", "gpu_ids"}
_PLACING |= {f"{role}_{what}" for role in ("prefill", "decode") for what in ("labels", "resources")}
_TRAINERS_OWN = {"model", "revision", "load_weights", "config"}
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class EngineSource:
    """The first of these that is given decides. With none, the engine is launched."""

    engine: Engine | None
    settings: Mapping[str, Any] | None
    url: str | None

    def __post_init__(self) -> None:
        if self.engine is not None and not isinstance(self.engine, Engine):
            raise SettingsError(f"engine must come from pdray.launch or pdray.connect, not be {quote(self.engine)}")
        if self.engine is not None and self.settings is not None:
            raise SettingsError("engine_settings are for an engine that the trainer launches, but engine was given")
        for name in _TRAINERS_OWN.intersection(self.settings or ()):
            raise SettingsError(
                f"engine_settings cannot hold {name!r}, as the launch follows the trainer's model and configuration; "
                "launch the engine yourself, and pass it as engine"
            )


@dataclass(frozen=True)
class TrainersEngine:
    handle: Engine | None  # only in the main process
    name: str
    ray_address: str | None  # None for a private cluster, which `connect` finds by the name
    max_tokens: int  # of a prompt and its completion
    shares_gpus: bool
    takes_shards: bool
    spec: ModelSpec


def open_engine(trainer: Any, source: EngineSource, defaults: Mapping[str, Any]) -> TrainersEngine:
    """Every process calls this. `defaults` are the settings that TRL's configuration gives a launch."""
    gpu_ids, dtypes, engine = _gpus_of_main_host(trainer.accelerator), _dtypes(trainer), source.engine
    hosts = set(gather_object([socket.gethostname()]))

    def open_on_main() -> TrainersEngine:
        nonlocal engine
        shares_gpus = False
        if engine is None and source.settings is None and source.url:
            engine = _connect(source.url, trainer.args.vllm_server_timeout)
        elif engine is None:
            given = source.settings or {}
            shares_gpus = bool(gpu_ids) and not _is_placed(given)
            engine = _launch(trainer, launch_settings({**defaults, **dtypes}, given, gpu_ids))
        info = engine._handle.connect().info
        _warn_of_other_dtypes(info.deployment, **dtypes)
        address = None if engine.name in local_engines.addresses() else ray.get_runtime_context().gcs_address
        max_tokens = min(info.deployment.spec.context_length, info.pool_tokens)
        sharded = takes_shards(info.deployment, hosts)
        return TrainersEngine(None, engine.name, address, max_tokens, shares_gpus, sharded, info.deployment.spec)

    opened = on_main(trainer.accelerator, open_on_main)
    return replace(opened, handle=engine) if trainer.accelerator.is_main_process else opened


def takes_shards(deployment: Deployment, hosts: set[str]) -> bool:
    """Whether processes on these hosts can each send their own. FSDP's shards would cut through FP8's blocks."""
    nodes = [] if deployment.loopback else ray.nodes()
    reached = {socket.gethostname(), *(node["NodeManagerHostname"] for node in nodes if node["Alive"])}
    return hosts <= reached and not deployment.spec.quantization


def launch_settings(defaults: Mapping[str, Any], given: Mapping[str, Any], gpu_ids: list[str]) -> dict[str, Any]:
    """Unless `given` places the engine, it fills the trainer's GPUs with decode nodes, or has one node on the CPU."""
    settings = {"prefill": 0, "load_weights": False, **defaults, **given}
    if _is_placed(given):  # so no trainer needs a share of that memory
        return settings | {"memory_fraction": given.get("memory_fraction")}
    if not gpu_ids:
        return {"device": "cpu"} | settings
    num_ranks = max(settings.get("decode_tp") or settings.get("tp") or 1, settings.get("dp_attention") or 1)
    return {"gpu_ids": gpu_ids, "decode": max(1, len(gpu_ids) // num_ranks)} | settings


def _is_placed(given: Mapping[str, Any]) -> bool:
    return not _PLACING.isdisjoint(given) or str(given.get("device")) == "cpu"


def _launch(trainer: Any, settings: Mapping[str, Any]) -> Engine:
    """From the config in memory, which may differ from any checkpoint's. The weights come with the first update."""
    with tempfile.TemporaryDirectory(prefix="pdray-trl-") as folder:
        trainer.model.config.save_pretrained(folder)
        # It may name more end tokens. Its `save_pretrained` would refuse sampling defaults that do not agree.
        trainer.model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        getattr(trainer.processing_class, "tokenizer", trainer.processing_class).save_pretrained(folder)
        return pdray.launch(folder, **settings)


def _connect(url: str, timeout: float) -> Engine:
    """HTTP only says which engine is meant. Requests and weights go through Ray and UCX."""
    key = os.environ.get("PDRAY_API_KEY")
    headers, deadline = {"Authorization": f"Bearer {key}"} if key else {}, time.monotonic() + timeout
    while True:
        try:
            reply = httpx.get(f"{url.rstrip('/')}/server_info", headers=headers, timeout=timeout)
            break
        except httpx.TransportError as error:
            if time.monotonic() > deadline or isinstance(error, httpx.UnsupportedProtocol):
                raise EngineUnavailableError(
                    f"no engine answers at {url} ({error}); start `pdray serve` there, raise vllm_server_timeout, "
                    "or give the trainer engine_settings={} to launch one"
                ) from None
            time.sleep(_POLL_SECONDS)
    if reply.status_code == 401:
        raise EngineUnavailableError(f"the engine at {url} needs its API key; set PDRAY_API_KEY")
    try:
        name, address = reply.json()["name"], reply.json()["address"]
    except (ValueError, LookupError, TypeError):
        raise EngineUnavailableError(
            f"the server at {url} does not answer as pdray does: /server_info gave {reply.status_code} "
            f"{quote(reply.text)}"
        ) from None
    return pdray.connect(name, address=address)


def _gpus_of_main_host(accelerator: Any) -> list[str]:
    if accelerator.device.type != "cuda":
        return []
    index, visible = accelerator.device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    places = gather_object([(socket.gethostname(), visible.split(",")[index].strip() if visible else str(index))])
    return list(dict.fromkeys(gpu for host, gpu in places if host == places[0][0]))


def _dtypes(trainer: Any) -> dict[str, str]:
    """The types of the trainer's products. A head that rounds gets the default, as float32 logits are closer to it."""
    mixed = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision)
    # `model.dtype` is the embedding's, which is cast with a head that is tied to it.
    norms = (each.dtype for name, each in trainer.model.named_parameters() if name.endswith("layernorm.weight"))
    dtype = mixed or str(next(norms, trainer.model.dtype)).removeprefix("torch.")
    is_cast = getattr(trainer.args, "cast_lm_head_to_fp32", False)  # the async trainer has no such option
    return {"dtype": dtype} | ({"logits_dtype": "float32"} if is_cast else {})


def _warn_of_other_dtypes(deployment: Deployment, dtype: str, logits_dtype: str | None = None) -> None:
    if deployment.dtype != dtype:
        message = "the engine computes in %s but the trainer in %s, which widens the gap between their logprobs"
        logger.warning(message, deployment.dtype, dtype)
    elif logits_dtype not in (None, deployment.logits_dtype):
        message = "the engine's logits are in %s but the trainer's in %s; launch it with logits_dtype=float32"
        logger.warning(message, deployment.logits_dtype, logits_dtype)
