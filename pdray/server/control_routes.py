"""The routes by which a trainer pauses the engine, aborts its requests and frees its memory, as for SGLang or vLLM."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.values import short_text
from pdray.server.actions import action_route
from pdray.server.control_requests import (
    AbortBody,
    ContinueBody,
    FlushBody,
    OccupationBody,
    PauseBody,
    ResetCacheBody,
    SleepBody,
    VllmAbortBody,
    VllmPauseBody,
    WakeBody,
)
from pdray.server.fields import Body
from pdray.server.load import load_of

router = APIRouter()
_route = partial(action_route, router)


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


@_route("/abort_requests", "The matching requests are aborted.")
async def abort_requests(engine: GatewayEngine, body: VllmAbortBody) -> dict[str, Any]:
    if rids := {short_text("an id in request_ids", rid) for rid in body.request_ids}:
        await asyncio.gather(*map(engine.abort, rids))
        return {"status": "aborted", "aborted": len(body.request_ids)}
    load = await load_of(engine)
    await engine.abort_all()
    return {"status": "aborted", "aborted": load.num_requests}


@_route("/reset_prefix_cache", "The prefix cache is empty.")
async def reset_prefix_cache(engine: GatewayEngine, body: ResetCacheBody) -> None:
    await (engine.retract_and_flush() if body.reset_running_requests else engine.flush_cache())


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
