"""The routes that say how the engine is."""

import asyncio
import uuid

from fastapi import APIRouter, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.policies.health import probe_may_generate
from pdray.protocol.errors import EngineUnavailableError, QueueFullError
from pdray.server.http import engine_of, reply

router = APIRouter()

_PROBE_SECONDS = 20.0


@router.get("/live")
async def live() -> Response:
    return reply({"live": True})


@router.get("/health")
async def health(request: Request) -> Response:
    """Answers from the gateway's view of the cluster, so it enters no queue and needs no batch."""
    view = engine_of(request).view
    return reply({"healthy": view.healthy, "problems": view.problems}, 200 if view.healthy else 503)


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    engine = engine_of(request)
    if engine.view.healthy and await _is_idle(engine) and (failure := await _probe(engine)):
        return reply({"healthy": False, "problems": [failure]}, 503)
    return await health(request)


async def _is_idle(engine: GatewayEngine) -> bool:
    try:
        nodes, view = await asyncio.wait_for(asyncio.gather(engine.nodes(), engine.fresh_view()), 2)
    except (TimeoutError, EngineUnavailableError):
        return False  # requests do not need the controller, so its absence is no ill health
    return probe_may_generate(gate_is_open=view.gate == "open", load=sum(node["load"] for node in nodes))


async def _probe(engine: GatewayEngine) -> str | None:
    """Makes one token from a prompt that is long enough for a handoff. Returns why that failed, if it did."""
    length = min(engine.deployment.settings.min_handoff_tokens + 1, engine.limits.max_tokens - 1, 256)
    probe = engine.generate([0] * length, {"max_new_tokens": 1}, cache_salt=uuid.uuid4().hex)
    try:
        (result,) = await asyncio.wait_for(probe, _PROBE_SECONDS)
    except (TimeoutError, QueueFullError):
        return None  # work or a pause got ahead of it; a node that has stalled shows in the view
    message = result.finish_reason.message if result.finish_reason else None
    return None if message is None or message.startswith("aborted") else message
