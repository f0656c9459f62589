"""Puts the routes together, each behind its guard."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from pdray.policies.access import Access, Denial
from pdray.protocol.errors import EngineUnavailableError, EpisodeNotFoundError, PdrayError, QueueFullError
from pdray.protocol.version import VERSION
from pdray.server import (
    adapter_routes,
    checker_route,
    control_routes,
    docs_route,
    episode_routes,
    generate_route,
    health_routes,
    info_routes,
    metrics_route,
    openai_routes,
    refused_routes,
    token_route,
    weight_routes,
)
from pdray.server.answering import note_arrival
from pdray.server.http import engine_of, error_body, reply
from pdray.server.json_body import Turns
from pdray.server.rests import Rests
from pdray.server.retry_hint import RetryHint


def make_app(access: Access) -> FastAPI:
    async def guard_generation(request: Request) -> None:
        _enforce(access.check_generation(request.headers))
        note_arrival(request)

    async def guard_control(request: Request) -> None:
        request.state.is_control = True
        _enforce(access.check_control(request.headers))

    handlers: dict[Any, Any] = dict.fromkeys((PdrayError, HTTPException, ClientDisconnect), _refuse)
    app = FastAPI(title="pdray", version=VERSION, docs_url=None, redoc_url=None, exception_handlers=handlers)
    app.state.engine, app.state.turns, app.state.rests = None, Turns(), Rests()
    app.state.probe, app.state.retry_hint = health_routes.Probe(), RetryHint()
    app.add_middleware(_OriginGuard, access=access)
    for routes in health_routes, docs_route:
        app.include_router(routes.router)
    for routes in generate_route, openai_routes, token_route, info_routes, metrics_route:
        app.include_router(routes.router, dependencies=[Depends(guard_generation)])
    for guard, prefix in (guard_generation, ""), (episode_routes.guard_episode, "/episodes/{episode_id}"):
        app.include_router(openai_routes.agent_router, prefix=prefix, dependencies=[Depends(guard)])
    for routes in episode_routes, control_routes, weight_routes, adapter_routes, checker_route, refused_routes:
        app.include_router(routes.router, dependencies=[Depends(guard_control)])
    return app


class _OriginGuard:
    """Stands before the routing, so that it covers every path and method."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        denial = self._access.check_origin(Headers(scope=scope)) if scope["type"] == "http" else None
        app = reply(error_body(denial.message, denial.status), denial.status) if denial else self._app
        await app(scope, receive, send)


def _enforce(denial: Denial | None) -> None:
    if denial:
        raise HTTPException(*denial)


async def _refuse(request: Request, error: Exception) -> Response:
    status, message, headers = 400, str(error), {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, EpisodeNotFoundError):
        status = 404
    elif isinstance(error, QueueFullError):
        engine = engine_of(request)
        seconds = request.app.state.retry_hint.on_refusal(engine.view, engine.deployment.settings)
        status, headers = 503, {"Retry-After": str(seconds)}
    elif isinstance(error, EngineUnavailableError):
        status, headers = 503, {"Retry-After": "1"}
    body = error_body(message, status)
    if getattr(request.state, "is_control", False):
        body |= {"success": False, "status": "error", "message": body["error"]["message"]}
    return reply(body, status, headers)
