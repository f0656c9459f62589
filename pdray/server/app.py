"""Puts the routes together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pdray.protocol.errors import EngineUnavailableError, PdrayError, QueueFullError
from pdray.server import control_routes, generate_route, health_routes, info_routes, metrics_route, openai_routes
from pdray.server.access import Keys
from pdray.server.http import error_body, reply


def make_app(keys: Keys) -> FastAPI:
    handlers = dict.fromkeys((PdrayError, HTTPException, ClientDisconnect), _refuse)
    app = FastAPI(title="pdray", version=version("pdray"), redoc_url=None, exception_handlers=handlers)  # type: ignore[arg-type]
    app.state.engine = None
    app.include_router(health_routes.router)
    for routes in generate_route, openai_routes, info_routes, metrics_route:
        app.include_router(routes.router, dependencies=[Depends(keys.guard_generation)])
    app.include_router(control_routes.router, dependencies=[Depends(keys.guard_control)])
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply(error_body(error.detail, error.status_code), error.status_code, dict(error.headers or {}))
    if isinstance(error, EngineUnavailableError | QueueFullError):
        return reply(error_body(str(error), 503), 503, {"Retry-After": "1"})
    return reply(error_body(str(error), 400), 400)
