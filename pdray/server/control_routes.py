"""The routes by which a trainer pauses the engine and updates its weights, in SGLang's dialect and vLLM's."""

import difflib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, Literal, get_type_hints

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Struct

from pdray.client.arguments import version_name
from pdray.client.gateway_engine import GatewayEngine
from pdray.client.weight_calls import DEFAULT_GROUP
from pdray.protocol.cluster import PauseMode
from pdray.protocol.errors import InvalidRequestError, PdrayError, unknown_name
from pdray.server.http import documented, engine_of, error_body, read_json, reply, typed

router = APIRouter()

Action = Callable[[GatewayEngine, Any], Awaitable[dict[str, Any] | None]]


def _route(path: str, message: str, methods: tuple[str, ...] = ("POST",)) -> Callable[[Action], Action]:
    """Serves an action. Its reply has the fields that either family of SGLang's routes would."""

    def register(action: Action) -> Action:
        shape = get_type_hints(action)["body"]

        async def endpoint(request: Request) -> Response:
            engine = engine_of(request)
            try:
                body = _parse(dict(request.query_params) | await read_json(request), shape)
                extra = await action(engine, body)
            except PdrayError as error:
                failure = error_body(str(error), 400)
                return reply(
                    {"success": False, "status": "error", "message": failure["error"]["message"]} | failure, 400
                )
            return reply({"success": True, "status": "ok", "message": message} | (extra or {}))

        for method in methods:
            schema = documented(shape) if method == "POST" else None
            router.add_api_route(path, endpoint, methods=[method], name=action.__name__, openapi_extra=schema)
        return action

    return register


def _parse(fields: dict[str, Any], shape: Any) -> Any:
    """Trainers send tuning flags that mean nothing here, so only a near miss of a real field is refused."""
    known = shape.__struct_fields__
    for name in itertools.islice(fields.keys() - set(known), 100):
        if difflib.get_close_matches(name[:100], known, cutoff=0.85):
            raise InvalidRequestError(unknown_name("field", name, known))
    return typed(fields, shape)


class _Empty(Struct):
    pass


class _Pause(Struct):
    mode: PauseMode = "abort"


_VLLM_MODES: dict[str, PauseMode] = {"abort": "abort", "wait": "drain", "keep": "in_place"}


class _VllmPause(Struct):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class _Abort(Struct):
    rid: str = ""
    abort_all: bool = False


class _UpdateBody(Struct, kw_only=True):
    weight_version: str | int | None = None
    abort_all_requests: bool = False


class _FromDisk(_UpdateBody):
    model_path: str
    keep_pause: bool = False
    partial: bool = False


class _FromDistributed(_UpdateBody):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = DEFAULT_GROUP
    load_format: str | None = None


class _End(Struct):
    weight_version: str | int | None = None
    partial: bool = False


class _GroupName(Struct, kw_only=True):
    group_name: str = DEFAULT_GROUP


class _Group(_GroupName):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str = "nccl"


class _Rename(Struct):
    new_version: str | int
    abort_all_requests: bool = True


class _Check(Struct):
    action: Literal["checksum"]


@_route("/pause_generation", "Generation is paused.")
async def pause_generation(engine: GatewayEngine, body: _Pause) -> None:
    await engine.pause_generation(body.mode)


@_route("/continue_generation", "Generation continues.")
async def continue_generation(engine: GatewayEngine, body: _Empty) -> None:
    await engine.continue_generation()


@_route("/abort_request", "The matching requests are aborted.")
async def abort_request(engine: GatewayEngine, body: _Abort) -> None:
    if body.abort_all:
        await engine.abort_all()
    elif body.rid:
        await engine.abort(body.rid)
    else:
        raise InvalidRequestError("give a rid, or set abort_all")


@_route("/flush_cache", "The prefix cache is empty.", ("GET", "POST"))
async def flush_cache(engine: GatewayEngine, body: _Empty) -> None:
    await engine.flush_cache()


@_route("/pause", "Generation is paused.")
async def pause(engine: GatewayEngine, body: _VllmPause) -> dict[str, Any]:
    await engine.pause_generation(_VLLM_MODES["wait" if body.wait_for_inflight_requests else body.mode])
    if body.clear_cache:
        await engine.flush_cache()
    return {"status": "paused"}


@_route("/resume", "Generation continues.")
async def resume(engine: GatewayEngine, body: _Empty) -> dict[str, Any]:
    await engine.continue_generation()
    return {"status": "resumed"}


@_route("/update_weights_from_disk", "Every node has the new weights.")
async def update_weights_from_disk(engine: GatewayEngine, body: _FromDisk) -> None:
    await engine.update_weights_from_disk(
        body.model_path,
        body.weight_version,
        partial=body.partial,
        mode="abort" if body.abort_all_requests else None,
        keep_pause=body.keep_pause,
    )


@_route("/init_weights_update_group", "The engine has joined the group.")
async def init_weights_update_group(engine: GatewayEngine, body: _Group) -> None:
    await engine.init_weights_update_group(
        body.master_address,
        body.master_port,
        body.rank_offset,
        body.world_size,
        body.group_name,
        body.backend,
    )


@_route("/update_weights_from_distributed", "Every node has staged the bucket.")
async def update_weights_from_distributed(engine: GatewayEngine, body: _FromDistributed) -> None:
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
async def destroy_weights_update_group(engine: GatewayEngine, body: _GroupName) -> None:
    await engine.destroy_weights_update_group(body.group_name)


@_route("/begin_weight_update", "An update is open.")
async def begin_weight_update(engine: GatewayEngine, body: _Empty) -> None:
    await engine.begin_broadcast_update()


@_route("/end_weight_update", "Every node has the new weights.")
async def end_weight_update(engine: GatewayEngine, body: _End) -> None:
    await engine.commit_broadcast_update(body.weight_version, partial=body.partial)


@_route("/update_weight_version", "The weights have their new name.")
async def update_weight_version(engine: GatewayEngine, body: _Rename) -> dict[str, Any]:
    name = version_name(body.new_version)
    if body.abort_all_requests:
        await _abort_unless_paused(engine)
    await engine.rename_weights(name)
    return {"new_version": name}


@_route("/weights_checker", "These are the nodes' checksums.")
async def weights_checker(engine: GatewayEngine, body: _Check) -> dict[str, Any]:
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


async def _abort_unless_paused(engine: GatewayEngine) -> None:
    """A pause's own mode has already decided what becomes of the requests that it caught."""
    if (await engine.fresh_view()).gate == "open":
        await engine.abort_all()
