"""The route that Prometheus scrapes."""

from fastapi import APIRouter, Request, Response

from pdray.client.metrics_server import TEXT_FORMAT
from pdray.server.http import engine_of, get

router = APIRouter()


@get(router, "/metrics")
async def metrics(request: Request) -> Response:
    return Response(await engine_of(request).metrics(), media_type=TEXT_FORMAT)
