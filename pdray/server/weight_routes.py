"""The routes by which a trainer updates the weights, as for SGLang or prime-rl's vLLM."""

import contextlib
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from pdray.client.arguments import broadcast_for, version_name
from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import PdrayError
from pdray.protocol.updates import HTTP_OWNER
from pdray.server.actions import action_route
from pdray.server.control_requests import (
    BeginBody,
    BucketBody,
    EndBody,
    FromDiskBody,
    GroupBody,
    GroupNameBody,
    RenameBody,
    WeightDirBody,
)
from pdray.server.fields import parse
from pdray.server.http import engine_of

router = APIRouter()
_route = partial(action_route, router)


async def _refuse_bucket(request: Request, fields: dict[str, Any], reason: str) -> None:
    """The trainer is broadcasting meanwhile, and would hang if nobody received."""
    layout = {name: fields.get(name) for name in ("names", "dtypes", "shapes", "group_name", "load_format")}
    with contextlib.suppress(PdrayError):
        body = parse(layout, BucketBody)
        broadcast = broadcast_for(HTTP_OWNER, body.names, body.dtypes, body.shapes, body.load_format, None)
        await engine_of(request).refuse_broadcast(body.group_name, broadcast, reason)


@_route("/update_weights_from_disk", "Every node has the new weights.")
async def update_weights_from_disk(engine: GatewayEngine, body: FromDiskBody) -> None:
    await engine.update_weights_from_disk(
        body.model_path,
        body.weight_version,
        partial=body.partial,
        mode="abort" if body.abort_all_requests else None,
        keep_pause=body.keep_pause,
    )


@_route("/update_weights", "Every node has the new weights.")
async def update_weights(engine: GatewayEngine, body: WeightDirBody) -> None:
    await engine.update_weights_from_disk(body.weight_dir)


@_route("/init_weights_update_group", "The engine has joined the group.")
async def init_weights_update_group(engine: GatewayEngine, body: GroupBody) -> None:
    await engine.init_weights_update_group(
        body.master_address,
        body.master_port,
        body.rank_offset,
        body.world_size,
        body.group_name,
        body.backend,
    )


@_route("/update_weights_from_distributed", "Every node has staged the bucket.", on_refusal=_refuse_bucket)
async def update_weights_from_distributed(engine: GatewayEngine, body: BucketBody) -> None:
    if body.abort_all_requests:
        await _abort_unless_paused(engine)
    await engine.update_weights_from_distributed(
        body.names,
        body.dtypes,
        body.shapes,
        body.group_name,
        weight_version=body.weight_version,
        load_format=body.load_format,
    )


@_route("/destroy_weights_update_group", "The engine has left the group.")
async def destroy_weights_update_group(engine: GatewayEngine, body: GroupNameBody) -> None:
    await engine.destroy_weights_update_group(body.group_name)


@_route("/begin_weight_update", "An update is open.")
async def begin_weight_update(engine: GatewayEngine, body: BeginBody) -> None:
    await engine.begin_broadcast_update()


@_route("/end_weight_update", "Every node has the new weights.")
async def end_weight_update(engine: GatewayEngine, body: EndBody) -> None:
    await engine.commit_broadcast_update(body.weight_version, partial=body.partial)


@_route("/update_weight_version", "The weights have their new name.")
async def update_weight_version(engine: GatewayEngine, body: RenameBody) -> dict[str, Any]:
    name = version_name(body.new_version)
    if body.abort_all_requests:
        await _abort_unless_paused(engine)
    await engine.rename_weights(name)
    return {"new_version": name}


async def _abort_unless_paused(engine: GatewayEngine) -> None:
    """A pause's own mode has already decided what becomes of the requests that it caught."""
    if (await engine.fresh_view()).gate == "open":
        await engine.abort_all()
