"""The route that Prometheus scrapes."""

from fastapi import APIRouter, Request, Response

from pdray.server.http import engine_of, get

router = APIRouter()

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@get(router, "/metrics")
async def metrics(request: Request) -> Response:
    return Response(await engine_of(request).metrics(), media_type=_TEXT_FORMAT)
