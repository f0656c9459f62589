"""`POST /generate` in SGLang's dialect, as a translation onto the Python client."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pdray.client.prompts import is_batch
from pdray.protocol.results import Result, join
from pdray.protocol.scores import TokenScore
from pdray.server.answering import EventStream, read_samples, whole_results
from pdray.server.fields import read_body
from pdray.server.generate_request import Generate
from pdray.server.http import documented, engine_of
from pdray.server.json_parts import LazyArray, reply_in_parts
from pdray.server.mask_fields import sglangs_fields, slimes_fields, take_top_p_replay
from pdray.server.version_json import kv_versions_json, spans_json

router = APIRouter()


@router.post("/generate", openapi_extra=documented(Generate, text="Once upon a time"))
async def generate(request: Request) -> Response:
    body = await read_body(request, Generate)
    prompts, replay = body.prompts(), take_top_p_replay(body.sampling_params, engine_of(request).limits)
    samples = await read_samples(request, prompts, body.sampling_params, body.options(replay), body.stream)
    is_many = is_batch(prompts) or len(samples) > 1
    if not body.stream:
        results = await whole_results(request, samples)
        replies = LazyArray(results, lambda result: _render(result, body, replay.with_masks))
        return reply_in_parts(replies if is_many else _render(results[0], body, replay.with_masks))

    so_far: dict[int, Result] = {}

    def render(index: int, piece: Result) -> object:
        so_far[index] = join(so_far.get(index), piece)
        return _render(so_far[index], body, replay.with_masks) | ({"index": index} if is_many else {})

    return EventStream(request, samples, render)


def _render(result: Result, body: Generate, for_slime: bool = False) -> dict[str, Any]:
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
        "weight_versions": spans_json(result.weight_versions),
        "prefill_weight_versions": spans_json(result.prefill_weight_versions),
        "output_token_logprobs": [(logprob, token, None) for logprob, token in pairs],
        "input_token_logprobs": LazyArray(result.prompt_scores, _own_triple, result.prompt_scores.width),
    }
    if result.finish_reason:
        meta_info["kv_versions"] = kv_versions_json(result.kv_versions)
    # Only a stream's last event has them, as they can be megabytes. A sample that was aborted before its first token
    # has not even its prompt's, and slime would reshape the empty buffer.
    if body.return_routed_experts and (finish := result.finish_reason) and (result.token_ids or finish.type != "abort"):
        meta_info["routed_experts"] = result.route_bytes  # which JSON holds as base64
    if result.finish_reason and (mask := result.sampling_mask) is not None:  # likewise
        meta_info |= slimes_fields(mask) if for_slime and mask else {}
        meta_info |= sglangs_fields(mask) if body.return_sampling_mask else {}
    for side, scores in ("input", result.prompt_scores), ("output", result.output_scores):
        if body.return_logprob and body.top_logprobs_num:
            meta_info[f"{side}_top_logprobs"] = LazyArray(scores, lambda at: _triples(at, at.top), scores.width)
        if body.return_logprob and body.token_ids_logprob:
            meta_info[f"{side}_token_ids_logprobs"] = LazyArray(
                scores, lambda at: _triples(at, at.chosen), scores.width
            )
    return {"text": result.text, "output_ids": result.token_ids, "meta_info": meta_info}


def _own_triple(score: TokenScore) -> tuple[float | None, int, None]:
    return score.logprob, score.token_id, None


def _triples(score: TokenScore, pairs: list[tuple[float, int]]) -> list[tuple[float, int, None]] | None:
    return None if score.logprob is None else [(logprob, token, None) for logprob, token in pairs]
