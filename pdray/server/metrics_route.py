"""The route that Prometheus scrapes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Request, Response

from pdray.server.http import engine_of

router = APIRouter()

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_thread = ThreadPoolExecutor(1, thread_name_prefix="metrics")  # shared pools can fill with calls to the controller


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    text = await asyncio.get_running_loop().run_in_executor(_thread, engine_of(request).metrics)
    return Response(text, media_type=_TEXT_FORMAT)
