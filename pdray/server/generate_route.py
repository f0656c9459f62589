"""`POST /generate` in SGLang's dialect, as a translation onto the Python client."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from pdray.client.prompts import is_batch
from pdray.protocol.plan import TokenScore
from pdray.protocol.results import Result, join
from pdray.server.answering import event_stream, read_samples, whole_results
from pdray.server.fields import read_body
from pdray.server.generate_request import Generate
from pdray.server.http import documented, reply

router = APIRouter()


@router.post("/generate", openapi_extra=documented(Generate, text="Once upon a time"))
async def generate(request: Request) -> Response:
    body = await read_body(request, Generate)
    prompts = body.prompts()
    samples = await read_samples(request, prompts, body.sampling_params, body.options(), body.stream)
    if not body.stream:
        results = await whole_results(request, samples)
        replies = await asyncio.to_thread(lambda: [_render(result, body) for result in results])
        return reply(replies if is_batch(prompts) or len(replies) > 1 else replies[0])

    so_far: dict[int, Result] = {}

    def render(index: int, piece: Result) -> list[object]:
        so_far[index] = join(so_far.get(index), piece)
        return [_render(so_far[index], body) | ({"index": index} if is_batch(prompts) or len(samples) > 1 else {})]

    return await event_stream(request, samples, render)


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
