"""What every route needs of a request or a reply."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError, quote, unknown_name

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 32
MAX_BRACKETS = 1 << 20  # each can become an object, and parsing holds up every stream

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 503: "server_error"}

T = TypeVar("T")


def engine_of(request: Request) -> GatewayEngine:
    engine: GatewayEngine | None = request.app.state.engine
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
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise HTTPException(413, f"the body has over {MAX_BRACKETS:,} opening brackets, which is the limit")
    too_deep = InvalidRequestError(f"the body is nested more than {MAX_NESTING} deep")
    try:
        fields = json.loads(body.decode("utf-8-sig") or "{}")
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    brackets = _STRINGS.sub(b"", body).translate(None, _NOT_BRACKETS)
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_NESTING:
        raise too_deep
    return {name: value for name, value in fields.items() if value is not None}


def typed(fields: Mapping[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert(fields, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequestError(str(error)) from None


def refuse_unknown(fields: Mapping[str, Any], known: Collection[str], lacking: Collection[str]) -> None:
    """Clients send many fields as null, false or empty. One that asks for something is never ignored."""
    for name, value in fields.items():
        if name not in known and (any(value) if isinstance(value, list) else value):
            unsupported = f"{name} is not supported, so it cannot be {quote(value)}"
            raise InvalidRequestError(unsupported if name in lacking else unknown_name("field", name, known))


def documented(shape: type, **example: object) -> dict[str, Any]:
    """Describes a body to the OpenAPI page. Routes read bodies themselves, to keep to one validator."""
    _, components = msgspec.json.schema_components([shape])
    content = {"schema": _inlined(components[shape.__name__], components)} | ({"example": example} if example else {})
    return {"requestBody": {"content": {"application/json": content}}}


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
