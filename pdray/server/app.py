"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pdray.protocol.errors import EngineUnavailableError, PdrayError, QueueFullError
from pdray.server import control_routes, generate_route, health_routes
from pdray.server.http import error_body, reply


def make_app() -> FastAPI:
    app = FastAPI(
        title="pdray",
        openapi_url=None,
        exception_handlers=dict.fromkeys((PdrayError, HTTPException, ClientDisconnect), _refuse),
    )
    app.state.engine = None
    for routes in (health_routes.router, generate_route.router, control_routes.router):
        app.include_router(routes)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply(error_body(error.detail), error.status_code)
    if isinstance(error, EngineUnavailableError | QueueFullError):
        return reply(error_body(str(error)), 503, {"Retry-After": "1"})
    return reply(error_body(str(error)), 400)
