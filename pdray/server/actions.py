"""Makes a control route of a function that acts on the engine."""

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from fastapi import APIRouter, HTTPException, Request, Response

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import InvalidRequestError, PdrayError
from pdray.server.fields import parse, read_fields
from pdray.server.http import documented, engine_of, ignoring, reply

Action = Callable[[GatewayEngine, Any], Awaitable[dict[str, Any] | None]]
OnRefusal = Callable[[Request, dict[str, Any], str], Awaitable[None]]
"""Is given the fields that could not be parsed, and the reason."""


def action_route(
    router: APIRouter,
    path: str,
    message: str,
    methods: tuple[str, ...] = ("POST",),
    on_refusal: OnRefusal | None = None,
) -> Callable[[Action], Action]:
    """Serves an action. Its reply has the fields that either family of SGLang's routes would."""

    def register(action: Action) -> Action:
        shape = get_type_hints(action)["body"]

        async def endpoint(request: Request) -> Response:
            fields = await read_fields(request, shape)
            try:
                body = parse(fields, shape)
            except InvalidRequestError as error:
                if on_refusal:
                    await on_refusal(request, fields, str(error))
                raise
            engine = engine_of(request)
            try:
                extra = await action(engine, body)
            except PdrayError as error:  # never a 503, at which a client would repeat a call that took effect
                raise HTTPException(400, str(error)) from None
            return reply({"success": True, "status": "ok", "message": message} | (extra or {}))

        for method in methods:
            schema = documented(shape) if method == "POST" else ignoring(shape)
            router.add_api_route(path, endpoint, methods=[method], name=action.__name__, openapi_extra=schema)
        return action

    return register
