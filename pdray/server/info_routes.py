"""The routes that describe the cluster as one engine of SGLang's or vLLM's."""

import time
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.cluster import PAUSE_MODES
from pdray.protocol.version import VERSION
from pdray.server.fields import Body
from pdray.server.http import engine_of, get, reply
from pdray.server.load import load_of

router = APIRouter()


class _LoadsQuery(Body):
    hints = ("include",)  # the reply has all that there is


class _WorldSizeQuery(Body):
    hints = ("include_dp",)  # there is one rank either way


class _InfoQuery(Body):
    harmless = {"config_format": ("json",)}


@get(router, "/nodes")
async def nodes(request: Request) -> Response:
    return reply(await engine_of(request).nodes())


@get(router, "/v1/loads", _LoadsQuery)
async def loads(request: Request) -> Response:
    load = await load_of(engine_of(request))
    return reply(
        {"loads": [{"dp_rank": 0, "num_running_reqs": load.num_running, "num_waiting_reqs": load.num_waiting}]}
    )


@get(router, "/get_load")
async def get_load(request: Request) -> Response:
    load = await load_of(engine_of(request))
    requests = {"num_reqs": load.num_requests, "num_waiting_reqs": load.num_waiting}
    tokens = {"num_tokens": load.tokens_held + load.tokens_waiting, "num_pending_tokens": load.tokens_waiting}
    return reply([{"dp_rank": 0, **requests, **tokens, "ts_tic": time.perf_counter()}])


@get(router, "/workers")
async def workers(request: Request) -> Response:
    engine = engine_of(request)
    worker = {
        "id": engine.name,
        "url": str(request.base_url).rstrip("/"),  # as this caller reaches it, which a wildcard host would not say
        "worker_type": "regular",
        "is_healthy": engine.view.healthy,
        "load": (await load_of(engine)).num_requests,
    }
    return reply({"workers": [worker], "total": 1})


@get(router, "/server_info", _InfoQuery)
@get(router, "/get_server_info", _InfoQuery)
async def server_info(request: Request) -> Response:
    engine = engine_of(request)
    deployment, limits = engine.deployment, engine.limits
    settings = {
        name: value for name, value in msgspec.structs.asdict(deployment.settings).items() if "_key" not in name
    }
    return reply(
        settings
        | await _model_info(request)
        | {"name": deployment.name, "device": deployment.device, "dtype": deployment.dtype, "version": VERSION}
        | {"logits_dtype": deployment.logits_dtype, "quantization": deployment.spec.quantization}
        | {"port": request.scope["server"][1]}  # the setting may be 0
        | {"context_length": limits.context_length, "max_total_num_tokens": limits.pool_tokens}
        | {
            "tp_size": 1,
            "pp_size": 1,
            "dp_size": 1,
            "disaggregation_mode": "null",
            "enable_memory_saver": deployment.settings.memory_fraction is not None,
        }
        | {"ep_size": 1, "nnodes": 1, "node_rank": 0, "base_gpu_id": 0, "gpu_id_step": 1}  # miles demands these
        | {"vllm_config": _vllm_config(engine)}
    )


@get(router, "/version")
async def version(request: Request) -> Response:
    return reply({"version": VERSION})


@get(router, "/get_world_size", _WorldSizeQuery)
async def get_world_size(request: Request) -> Response:
    return reply({"world_size": 1})  # the whole cluster joins a trainer's group as one rank


@get(router, "/model_info")
@get(router, "/get_model_info")
async def model_info(request: Request) -> Response:
    return reply(await _model_info(request))


@get(router, "/get_weight_version")
@get(router, "/weight_info")
async def get_weight_version(request: Request) -> Response:
    return reply({"weight_version": (await _model_info(request))["weight_version"]})


@get(router, "/is_paused")
async def is_paused(request: Request) -> Response:
    view = await engine_of(request).fresh_view()
    return reply({"is_paused": view.gate in PAUSE_MODES})


@get(router, "/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return reply({"is_sleeping": bool((await engine_of(request).fresh_view()).asleep)})


def _vllm_config(engine: GatewayEngine) -> dict[str, Any]:
    """The part that TRL reads."""
    with_masks = engine.deployment.settings.return_sampling_mask
    return {
        "model_config": {
            "dtype": f"torch.{engine.deployment.dtype}",
            "max_model_len": engine.limits.max_tokens,
            # vLLM's raw ones come before the temperature, and its processed ones after top-k and top-p.
            "logprobs_mode": "processed_logprobs" if with_masks else "untruncated_logprobs",
            "return_sampling_mask": with_masks,
        },
        "parallel_config": {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1},
        "weight_transfer_config": None,
        "lora_config": None,
    }


async def _model_info(request: Request) -> dict[str, Any]:
    engine = engine_of(request)
    view = await engine.fresh_view()
    return {
        "model_path": view.model_path or engine.deployment.settings.model,
        "tokenizer_path": engine.deployment.settings.model,
        "served_model_name": engine.deployment.served_name,
        "is_generation": True,
        "weight_version": view.version.name,
    }
