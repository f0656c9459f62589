"""The routes that describe the cluster as one SGLang engine."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from pdray.protocol.cluster import PAUSE_MODES
from pdray.protocol.version import VERSION
from pdray.server.fields import Body
from pdray.server.http import engine_of, get, reply

router = APIRouter()


class _LoadsQuery(Body):
    hints = ("include",)  # the reply has all that there is


class _InfoQuery(Body):
    harmless = {"config_format": ("json",)}


@get(router, "/nodes")
async def nodes(request: Request) -> Response:
    return reply(await engine_of(request).nodes())


@get(router, "/v1/loads", _LoadsQuery)
async def loads(request: Request) -> Response:
    running, waiting = await _load(request)
    return reply({"loads": [{"dp_rank": 0, "num_running_reqs": running, "num_waiting_reqs": waiting}]})


@get(router, "/workers")
async def workers(request: Request) -> Response:
    engine = engine_of(request)
    worker = {
        "id": engine.name,
        "url": str(request.base_url).rstrip("/"),  # as this caller reaches it, which a wildcard host would not say
        "worker_type": "regular",
        "is_healthy": engine.view.healthy,
        "load": sum(await _load(request)),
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
        | {"quantization": deployment.spec.quantization}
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
    )


@get(router, "/model_info")
@get(router, "/get_model_info")
async def model_info(request: Request) -> Response:
    return reply(await _model_info(request))


@get(router, "/get_weight_version")
async def get_weight_version(request: Request) -> Response:
    return reply({"weight_version": (await _model_info(request))["weight_version"]})


@get(router, "/is_paused")
async def is_paused(request: Request) -> Response:
    view = await engine_of(request).fresh_view()
    return reply({"is_paused": view.gate in PAUSE_MODES})


@get(router, "/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return reply({"is_sleeping": bool((await engine_of(request).fresh_view()).asleep)})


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


async def _load(request: Request) -> tuple[int, int]:
    """The requests that run, and those that wait."""
    decode_nodes = [node for node in await engine_of(request).nodes() if node["role"] == "decode"]
    running = sum(node["queues"].get("running", 0) for node in decode_nodes)
    return running, sum(node["load"] for node in decode_nodes) - running
