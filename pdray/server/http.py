"""What every route needs of a request or a reply."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import EngineUnavailableError
from pdray.server.fields import Body, read_body

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "server_error"}

F = TypeVar("F", bound=Callable[..., Any])


def engine_of(request: Request) -> GatewayEngine:
    engine: GatewayEngine | None = request.app.state.engine
    if engine is None:
        raise EngineUnavailableError("the engine is starting")
    return engine


def get(router: APIRouter, path: str, shape: type[Body] = Body) -> Callable[[F], F]:
    """Adds a route that honours no field, and so refuses all but the hints of `shape`."""

    async def check_fields(request: Request) -> None:
        await read_body(request, shape)

    return router.get(path, dependencies=[Depends(check_fields)], openapi_extra=ignoring(shape))


def documented(shape: type[Body], **example: object) -> dict[str, Any]:
    """Describes a body to the OpenAPI page. Routes read bodies themselves, to keep to one validator."""
    _, components = msgspec.json.schema_components([shape])
    schema = _inlined(components[shape.__name__], components) | {"additionalProperties": False}
    content = {"schema": schema} | ({"example": example} if example else {})
    return {"requestBody": {"content": {"application/json": content}}} | ignoring(shape)


def ignoring(shape: type[Body]) -> dict[str, Any]:
    return {"x-ignored-fields": sorted(shape.hints)}


def like(shape: object) -> msgspec.Meta:
    """Documents a field that is passed to the validator unchecked."""
    (schema,), components = msgspec.json.schema_components([shape])
    return msgspec.Meta(extra_json_schema=_inlined(schema, components))


def reply(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_body(message: str, status: int) -> dict[str, Any]:
    """OpenAI's shape, which includes SGLang's."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    printable = message.encode(errors="backslashreplace").decode()  # it may repeat a caller's lone surrogate
    return {"error": {"message": printable, "type": kind, "param": None, "code": None}}


def _inlined(schema: Any, components: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, components) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(components[schema["$ref"].rpartition("/")[2]], components)
    return {key: _inlined(value, components) for key, value in schema.items()}
