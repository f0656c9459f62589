"""The routes that say how the engine is."""

import asyncio
import uuid

from fastapi import APIRouter, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.policies.health import probe_may_generate
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError, QueueFullError
from pdray.protocol.options import Options
from pdray.server.http import engine_of, get, reply

router = APIRouter()

_PROBE_SECONDS = 20.0
_SLOWEST_TOKENS_PER_SECOND = 100


@get(router, "/live")
async def live() -> Response:
    return reply({"live": True})


@get(router, "/health")
async def health(request: Request) -> Response:
    """Answers from the gateway's view of the cluster, so it enters no queue and needs no batch."""
    try:
        view = engine_of(request).view
    except EngineUnavailableError as error:
        return _unhealthy(str(error))
    return reply({"healthy": True, "problems": view.problems}) if view.healthy else _unhealthy(*view.problems)


@get(router, "/health_generate")
async def health_generate(request: Request) -> Response:
    if (answer := await health(request)).status_code != 200:
        return answer
    failure = await request.app.state.probe.failure(engine_of(request))
    return _unhealthy(failure) if failure else await health(request)


def _unhealthy(*problems: str) -> Response:
    return reply({"healthy": False, "problems": problems}, 503, {"Retry-After": "1"})


class Probe:
    """Callers share the probe under way, since another would take it for work and pass."""

    def __init__(self) -> None:
        self._task: asyncio.Task[str | None] | None = None

    async def failure(self, engine: GatewayEngine) -> str | None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(_probe(engine))
        return await asyncio.shield(self._task)


async def _is_idle(engine: GatewayEngine, own_load: int = 0) -> bool:
    try:
        nodes, view = await asyncio.wait_for(asyncio.gather(engine.nodes(), engine.fresh_view()), 2)
    except (TimeoutError, EngineUnavailableError):
        return False  # requests do not need the controller, so its absence is no ill health
    load = sum(max(0, node["load"] - own_load) for node in nodes)
    return probe_may_generate(gate_is_open=view.gate == "open", load=load)


async def _probe(engine: GatewayEngine) -> str | None:
    """If the cluster is idle, makes one token by way of a handoff. Returns why that failed, if it did."""
    if not await _is_idle(engine):
        return None
    length = engine.deployment.settings.min_handoff_tokens + 1
    if length >= engine.limits.max_tokens:  # no prompt is ever handed off
        length = 1
    patience = _PROBE_SECONDS + length / _SLOWEST_TOKENS_PER_SECOND
    options = Options(cache_salt=uuid.uuid4().hex, lora_path=engine.view.version.adapter)
    probe = asyncio.create_task(engine.generate([0] * length, {"max_new_tokens": 1}, **options))
    try:
        await asyncio.wait([probe], timeout=patience)
        if not probe.done():
            is_alone = await _is_idle(engine, own_load=1)  # or else work or a pause got ahead of it
            return f"the idle engine made no token in {patience:.0f} s" if is_alone else None
        (result,) = probe.result()
    except (QueueFullError, InvalidRequestError):  # work, or the load of an adapter, got ahead of it
        return None
    except EngineUnavailableError as error:
        return str(error)
    finally:
        probe.cancel()
    message = result.finish_reason.message if result.finish_reason else None
    return None if message is None or message.startswith("aborted") else message
