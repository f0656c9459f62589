"""What every route needs of a request or a reply."""

import json
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request, Response

from pdray.client.engine import Engine
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError

MAX_BODY_BYTES = 256 << 20

T = TypeVar("T")


def engine_of(request: Request) -> Engine:
    engine: Engine | None = request.app.state.engine
    if engine is None:
        raise EngineUnavailableError("the engine is starting")
    return engine


async def read_json(request: Request) -> dict[str, Any]:
    """The body's fields, less those that are null: null means the default."""
    body = bytearray()
    announced = int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        body += chunk
        if max(len(body), announced) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    try:
        fields = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def typed(fields: dict[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert(fields, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(str(error)) from None


def reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_body(message: str) -> dict[str, Any]:
    return {"error": {"message": message}}
