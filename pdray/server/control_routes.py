"""The routes by which a trainer pauses the engine, has it sleep and updates its weights, as for SGLang or vLLM."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from fastapi import APIRouter, HTTPException, Request, Response

from pdray.client.arguments import broadcast_for, version_name
from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import InvalidRequestError, PdrayError
from pdray.protocol.updates import HTTP_OWNER
from pdray.server.control_requests import (
    AbortBody,
    BeginBody,
    BucketBody,
    CheckBody,
    ContinueBody,
    EndBody,
    FlushBody,
    FromDiskBody,
    GroupBody,
    GroupNameBody,
    OccupationBody,
    PauseBody,
    RenameBody,
    SleepBody,
    VllmPauseBody,
    WakeBody,
)
from pdray.server.fields import Body, parse, read_fields
from pdray.server.http import documented, engine_of, ignoring, reply

router = APIRouter()

Action = Callable[[GatewayEngine, Any], Awaitable[dict[str, Any] | None]]


def _route(path: str, message: str, methods: tuple[str, ...] = ("POST",)) -> Callable[[Action], Action]:
    """Serves an action. Its reply has the fields that either family of SGLang's routes would."""

    def register(action: Action) -> Action:
        shape = get_type_hints(action)["body"]

        async def endpoint(request: Request) -> Response:
            fields = await read_fields(request, shape)
            try:
                body = parse(fields, shape)
            except InvalidRequestError as error:
                if shape is BucketBody:
                    await _refuse_bucket(request, fields, str(error))
                raise
            engine = engine_of(request)
            try:
                extra = await action(engine, body)
            except PdrayError as error:  # never a 503, at which a client would repeat a call that took effect
                raise HTTPException(400, str(error)) from None
            return reply({"success": True, "status": "ok", "message": message} | (extra or {}))

        for method in methods:
            schema = documented(shape) if method == "POST" else ignoring(shape)
            router.add_api_route(path, endpoint, methods=[method], name=action.__name__, openapi_extra=schema)
        return action

    return register


@_route("/pause_generation", "Generation is paused.")
async def pause_generation(engine: GatewayEngine, body: PauseBody) -> None:
    await engine.pause_generation(body.mode)


@_route("/continue_generation", "Generation continues.")
async def continue_generation(engine: GatewayEngine, body: ContinueBody) -> None:
    await engine.continue_generation()


@_route("/abort_request", "The matching requests are aborted.")
async def abort_request(engine: GatewayEngine, body: AbortBody) -> None:
    if body.abort_all:
        await engine.abort_all()
    elif body.rid:
        await engine.abort(body.rid)
    else:
        raise InvalidRequestError("give a rid, or set abort_all")


@_route("/flush_cache", "The prefix cache is empty.", ("GET", "POST"))
async def flush_cache(engine: GatewayEngine, body: FlushBody) -> None:
    await engine.flush_cache()


@_route("/pause", "Generation is paused.")
async def pause(engine: GatewayEngine, body: VllmPauseBody) -> dict[str, Any]:
    await engine.pause_generation(body.our_mode)
    if body.clear_cache:
        await engine.flush_cache()
    return {"status": "paused"}


@_route("/resume", "Generation continues.")
async def resume(engine: GatewayEngine, body: ContinueBody) -> dict[str, Any]:
    await engine.continue_generation()
    return {"status": "resumed"}


@_route("/sleep", "The engine sleeps.")
async def sleep(engine: GatewayEngine, body: SleepBody) -> dict[str, Any]:
    await engine.sleep(body.level, body.our_mode)
    return {"status": "sleeping", "level": body.level}


@_route("/release_kv_cache_memory", "The KV pools are freed.")
async def release_kv_cache_memory(engine: GatewayEngine, body: Body) -> dict[str, Any]:
    await engine.release_memory(frozenset(["kv_cache"]))
    return {"status": "kv_cache_released"}


@_route("/wake_up", "The engine has this memory again.")
async def wake_up(engine: GatewayEngine, body: WakeBody) -> dict[str, Any]:
    await engine.wake_up(body.tags)
    return {"status": "sleeping" if await engine.is_sleeping else "awake", "tags_woken": body.tags or None}


@_route("/release_memory_occupation", "The memory is freed.", ("GET", "POST"))
async def release_memory_occupation(engine: GatewayEngine, body: OccupationBody) -> None:
    if body.our_tags:
        await engine.release_memory(body.our_tags)


@_route("/resume_memory_occupation", "The engine has this memory again.", ("GET", "POST"))
async def resume_memory_occupation(engine: GatewayEngine, body: OccupationBody) -> None:
    if body.our_tags:
        await engine.wake_up(body.our_tags)


@_route("/update_weights_from_disk", "Every node has the new weights.")
async def update_weights_from_disk(engine: GatewayEngine, body: FromDiskBody) -> None:
    await engine.update_weights_from_disk(
        body.model_path,
        body.weight_version,
        partial=body.partial,
        mode="abort" if body.abort_all_requests else None,
        keep_pause=body.keep_pause,
    )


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


@_route("/update_weights_from_distributed", "Every node has staged the bucket.")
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


@_route("/weights_checker", "These are the nodes' checksums.")
async def weights_checker(engine: GatewayEngine, body: CheckBody) -> dict[str, Any]:
    checksums = await engine.weights_checksums()
    if len(set(checksums.values())) != 1:
        raise PdrayError(f"the nodes do not hold one set of weights: {checksums}")
    checksum = next(iter(checksums.values()))
    rank = {"parallelism_info": [{"rank": 0}], "checksums": {"model": checksum}}  # the shape that miles reads
    return {"checksum": checksum, "checksums": checksums, "ranks": [rank]}


@router.post("/update_weights_from_tensor")
async def update_weights_from_tensor() -> None:
    raise HTTPException(
        501,
        "this route takes a pickle, which would let any caller run code; use /update_weights_from_distributed",
    )


async def _refuse_bucket(request: Request, fields: dict[str, Any], reason: str) -> None:
    """The trainer is broadcasting meanwhile, and would hang if nobody received."""
    layout = {name: fields.get(name) for name in ("names", "dtypes", "shapes", "group_name", "load_format")}
    with contextlib.suppress(PdrayError):
        body = parse(layout, BucketBody)
        broadcast = broadcast_for(HTTP_OWNER, body.names, body.dtypes, body.shapes, body.load_format, None)
        await engine_of(request).refuse_broadcast(body.group_name, broadcast, reason)


async def _abort_unless_paused(engine: GatewayEngine) -> None:
    """A pause's own mode has already decided what becomes of the requests that it caught."""
    if (await engine.fresh_view()).gate == "open":
        await engine.abort_all()
