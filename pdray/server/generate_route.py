"""`POST /generate` in SGLang's dialect, as a translation onto the Python client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from pdray.client.prompts import Options, is_batch
from pdray.client.reading import collect_async, pieces_async
from pdray.protocol.errors import InvalidRequestError, PdrayError, quote, unknown_name
from pdray.protocol.results import Result, has_news, join
from pdray.server.http import EventStream, engine_of, error_body, read_json, reply, typed, unless_disconnected

router = APIRouter()


class _Body(msgspec.Struct):
    text: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    rid: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    return_logprob: bool = False
    stream: bool = False
    timeout: Any = None
    wait_for_room: bool = False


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
    options = Options(rid=body.rid, cache_salt=_salt(body), timeout=body.timeout, wait_for_room=body.wait_for_room)
    samples = await asyncio.to_thread(engine._reader.read, prompts, body.sampling_params, options, stream=body.stream)
    if body.stream:
        pieces = pieces_async(engine._session, samples)
        # The status line waits for the queue's answer, so that a refusal is a 503 here too.
        first = await unless_disconnected(request, _until_admitted(pieces, 0 if body.wait_for_room else len(samples)))
        order = {(sample.prompt_index, sample.request.sample_index): i for i, sample in enumerate(samples)}
        return EventStream(_events(first, pieces, order, body.return_logprob))
    results = await unless_disconnected(request, collect_async(engine._session, samples))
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


async def _until_admitted(pieces: AsyncGenerator[Result, None], num_samples: int) -> list[Result]:
    first: list[Result] = []
    admitted: set[tuple[int, int]] = set()
    while len(admitted) < num_samples:
        first.append(piece := await anext(pieces))
        admitted.add((piece.prompt_index, piece.sample_index))
    return first


async def _events(
    first: list[Result], rest: AsyncGenerator[Result, None], order: dict[tuple[int, int], int], return_logprob: bool
) -> AsyncGenerator[bytes, None]:
    so_far: dict[int, Result] = {}

    def event_for(piece: Result) -> bytes:
        index = order[piece.prompt_index, piece.sample_index]
        so_far[index] = join(so_far.get(index), piece)
        return _event(_render(so_far[index], return_logprob) | ({"index": index} if len(order) > 1 else {}))

    try:
        async with contextlib.aclosing(rest):
            yield b"".join(map(event_for, filter(has_news, first)))
            async for piece in rest:
                if has_news(piece):
                    yield event_for(piece)
    except PdrayError as error:
        yield _event(error_body(str(error)))
    yield b"data: [DONE]\n\n"


def _event(content: object) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
