"""Puts the routes together."""

import asyncio

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from pdray.protocol.errors import EngineUnavailableError, PdrayError
from pdray.server import control_routes, generate_route
from pdray.server.http import engine_of, error_body, reply

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    """Answers from the gateway's view of the cluster, so it waits for no node and enters no queue."""
    view = engine_of(request)._session.view
    return reply({"healthy": view.healthy, "problems": view.problems}, 200 if view.healthy else 503)


@router.get("/nodes")
async def nodes(request: Request) -> Response:
    return reply(await asyncio.to_thread(engine_of(request).nodes))


def make_app() -> FastAPI:
    app = FastAPI(title="pdray", openapi_url=None, exception_handlers={PdrayError: _refuse, HTTPException: _refuse})
    app.state.engine = None
    for routes in (router, generate_route.router, control_routes.router):
        app.include_router(routes)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply(error_body(error.detail), error.status_code)
    if isinstance(error, EngineUnavailableError):
        return reply(error_body(str(error)), 503, {"Retry-After": "1"})
    return reply(error_body(str(error)), 400)
