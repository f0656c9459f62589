"""`POST /generate` in SGLang's dialect, as a translation onto the Python client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from pdray.client.calls import collect_async, pieces_async
from pdray.client.prompts import is_batch
from pdray.protocol.errors import InvalidRequestError, PdrayError, quote, unknown_name
from pdray.protocol.results import Result, join
from pdray.server.http import engine_of, error_body, read_json, reply, typed

router = APIRouter()

T = TypeVar("T")


class _Body(msgspec.Struct):
    text: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    rid: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    return_logprob: bool = False
    stream: bool = False


_HINTS = {"routed_dp_rank", "disagg_prefill_dp_rank", "priority", "model"}
_UNSUPPORTED = {
    "logprob_start_len": "prompt logprobs",
    "top_logprobs_num": "top logprobs",
    "token_ids_logprob": "logprobs of chosen tokens",
    "return_routed_experts": "expert routes",
    "routed_experts_start_len": "expert routes",
    "image_data": "images",
    "lora_path": "adapters",
}


@router.post("/generate")
async def generate(request: Request) -> Response:
    engine, fields = engine_of(request), await read_json(request)
    body = typed(fields, _Body)
    _refuse_unsupported(fields)
    prompts = _prompts(body)
    samples = await asyncio.to_thread(
        engine._reader.read, prompts, body.sampling_params, body.rid, _salt(body), stream=body.stream
    )
    if body.stream:
        order = {(sample.prompt_index, sample.request.sample_index): i for i, sample in enumerate(samples)}
        events = _events(pieces_async(engine._session, samples), order, body.return_logprob)
        return StreamingResponse(events, media_type="text/event-stream")
    results = await _unless_disconnected(request, collect_async(engine._session, samples))
    replies = [_render(result, body.return_logprob) for result in results]
    return reply(replies if is_batch(prompts) or len(replies) > 1 else replies[0])


def _prompts(body: _Body) -> Any:
    if (body.text is None) == (body.input_ids is None):
        raise InvalidRequestError("give exactly one of text and input_ids")
    if body.text is not None:
        texts = body.text if isinstance(body.text, list) else [body.text]
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError(f"text must be a string or a list of strings, not {quote(body.text)}")
        return body.text
    if not isinstance(body.input_ids, list) or any(isinstance(item, str) for item in body.input_ids):
        raise InvalidRequestError(
            f"input_ids must be a list of token ids or of such lists, not {quote(body.input_ids)}"
        )
    return body.input_ids


def _salt(body: _Body) -> Any:
    """Either field names a namespace in the prefix cache, and the two together name another."""
    if not (body.cache_salt and body.extra_key):
        return body.cache_salt or body.extra_key
    if not (isinstance(body.cache_salt, str) and isinstance(body.extra_key, str)):
        raise InvalidRequestError("given together, cache_salt and extra_key must each be a string")
    return repr((body.cache_salt, body.extra_key))


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    """Clients send many fields as null, false or empty. One that asks for something is never ignored."""
    for name, value in fields.items():
        if name in _Body.__struct_fields__ or name in _HINTS:
            continue
        if name == "logprob_start_len":
            asks = value != -1 and fields.get("return_logprob")
        else:
            asks = any(value) if isinstance(value, list) and name != "token_ids_logprob" else value
        if asks and name in _UNSUPPORTED:
            raise InvalidRequestError(f"{name} asks for {_UNSUPPORTED[name]}, which pdray does not support")
        if asks:
            raise InvalidRequestError(unknown_name("field", name, _Body.__struct_fields__))


def _render(result: Result, return_logprob: bool) -> dict[str, Any]:
    pairs = zip(result.logprobs, result.token_ids, strict=True) if return_logprob else ()
    return {
        "text": result.text,
        "output_ids": result.token_ids,
        "meta_info": {
            "id": result.rid,
            "finish_reason": result.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": len(result.token_ids),
            "cached_tokens": result.cached_tokens,
            "e2e_latency": result.e2e_latency,
            "num_retractions": result.num_retractions,
            "weight_version": result.weight_version,
            "weight_versions": [span._asdict() for span in result.weight_versions],
            "prefill_weight_versions": [span._asdict() for span in result.prefill_weight_versions],
            "output_token_logprobs": [(logprob, token, None) for logprob, token in pairs],
            "input_token_logprobs": [],
        },
    }


async def _events(
    pieces: AsyncGenerator[Result, None], order: dict[tuple[int, int], int], return_logprob: bool
) -> AsyncGenerator[bytes, None]:
    so_far: dict[int, Result] = {}
    try:
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                index = order[piece.prompt_index, piece.sample_index]
                so_far[index] = join(so_far.get(index), piece)
                yield _event(_render(so_far[index], return_logprob) | ({"index": index} if len(order) > 1 else {}))
    except PdrayError as error:
        yield _event(error_body(str(error)))
    yield b"data: [DONE]\n\n"


def _event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


async def _unless_disconnected(request: Request, work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
    # The body has been read, so the next message is the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        done, _ = await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if task not in done:
            raise HTTPException(499, "the client disconnected")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()
