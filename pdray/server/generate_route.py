"""`POST /generate` in SGLang's dialect, as a translation onto the Python client."""

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from pdray.client.prompts import Options, is_batch
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.plan import TokenScore
from pdray.protocol.results import Result, join
from pdray.server.answering import event_stream, read_samples, whole_results
from pdray.server.http import documented, read_json, refuse_unknown, reply, typed
from pdray.server.shapes import Integer, Number, Sampling, Texts, TokenBatch, TokenIds

router = APIRouter()

_HINTS = ("disagg_prefill_dp_rank", "priority", "model", "log_metrics")
_LACKING = ("image_data", "lora_path")


class Generate(msgspec.Struct):
    text: Texts = None
    input_ids: TokenBatch = None
    sampling_params: Sampling = None
    return_logprob: bool = False
    logprob_start_len: Integer = None
    top_logprobs_num: Integer = None
    token_ids_logprob: TokenIds = None
    return_routed_experts: bool = False
    routed_experts_start_len: Integer = None
    routed_dp_rank: Integer = None
    stream: bool = False
    rid: Texts = None
    cache_salt: Texts = None
    extra_key: Texts = None
    timeout: Number = None
    wait_for_room: bool = False


@router.post("/generate", openapi_extra=documented(Generate, text="Once upon a time"))
async def generate(request: Request) -> Response:
    fields = await read_json(request)
    body = typed(fields, Generate)
    refuse_unknown(fields, (*Generate.__struct_fields__, *_HINTS), _LACKING)
    prompts = _prompts(body)
    options = Options(
        rid=body.rid,
        cache_salt=_salt(body),
        timeout=body.timeout,
        wait_for_room=body.wait_for_room,
        return_routed_experts=body.return_routed_experts,
        routed_experts_start_len=body.routed_experts_start_len,
        routed_dp_rank=body.routed_dp_rank,
    )
    if body.return_logprob:
        options["logprob_start_len"] = body.logprob_start_len
        options["top_logprobs_num"] = body.top_logprobs_num
        options["token_ids_logprob"] = body.token_ids_logprob
    samples = await read_samples(request, prompts, body.sampling_params, options, body.stream)
    if not body.stream:
        results = await whole_results(request, samples)
        replies = await asyncio.to_thread(lambda: [_render(result, body) for result in results])
        return reply(replies if is_batch(prompts) or len(replies) > 1 else replies[0])

    so_far: dict[int, Result] = {}

    def render(index: int, piece: Result) -> list[object]:
        so_far[index] = join(so_far.get(index), piece)
        return [_render(so_far[index], body) | ({"index": index} if is_batch(prompts) or len(samples) > 1 else {})]

    return await event_stream(request, samples, render)


def _prompts(body: Generate) -> Any:
    if (body.text is None) == (body.input_ids is None):
        raise InvalidRequestError("give exactly one of text and input_ids")
    if body.text is not None:
        texts = body.text if isinstance(body.text, list) else [body.text]
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError(f"text must be a string or a list of strings, not {quote(body.text)}")
        return body.text
    if not isinstance(body.input_ids, list) or str in map(type, body.input_ids):
        raise InvalidRequestError(
            f"input_ids must be a list of token ids or of such lists, not {quote(body.input_ids)}"
        )
    return body.input_ids


def _salt(body: Generate) -> Any:
    """Either field names a namespace in the prefix cache, and the two together name another."""
    if not (body.cache_salt and body.extra_key):
        return body.cache_salt or body.extra_key
    if not (isinstance(body.cache_salt, str) and isinstance(body.extra_key, str)):
        raise InvalidRequestError("given together, cache_salt and extra_key must each be a string")
    return repr((body.cache_salt, body.extra_key))


def _render(result: Result, body: Generate) -> dict[str, Any]:
    pairs = zip(result.logprobs, result.token_ids, strict=True) if body.return_logprob else ()
    meta_info: dict[str, Any] = {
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
        "input_token_logprobs": [(score.logprob, score.token_id, None) for score in result.prompt_scores],
    }
    # Only a stream's last event has them, as they can be megabytes. A sample that was aborted before its first token
    # has not even its prompt's, and slime would reshape the empty buffer.
    if body.return_routed_experts and (finish := result.finish_reason) and (result.token_ids or finish.type != "abort"):
        meta_info["routed_experts"] = result.route_bytes  # which JSON holds as base64
    for side, scores in ("input", result.prompt_scores), ("output", result.output_scores):
        if body.return_logprob and body.top_logprobs_num:
            meta_info[f"{side}_top_logprobs"] = [_triples(score, score.top) for score in scores]
        if body.return_logprob and body.token_ids_logprob:
            meta_info[f"{side}_token_ids_logprobs"] = [_triples(score, score.chosen) for score in scores]
    return {"text": result.text, "output_ids": result.token_ids, "meta_info": meta_info}


def _triples(score: TokenScore, pairs: list[tuple[float, int]]) -> list[tuple[float, int, None]] | None:
    return None if score.logprob is None else [(logprob, token, None) for logprob, token in pairs]
