"""Answers a request whose reply is a list of choices, as on OpenAI's routes and vLLM's token route."""

import re
import time
import uuid
from typing import Any

from fastapi import HTTPException, Request, Response
from msgspec import UNSET
from msgspec.structs import replace

from pdray.client.gateway_engine import GatewayEngine
from pdray.client.sample import Sample
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.results import Result
from pdray.server.answering import EventStream, read_samples, whole_results
from pdray.server.episode_call import episode_of
from pdray.server.http import engine_of
from pdray.server.json_parts import LazyArray, reply_in_parts
from pdray.server.mask_fields import is_cut
from pdray.server.openai_replies import Choices, Reply, Usage
from pdray.server.openai_requests import OUR_NAMES, GenerationBody, StreamOptions

_THEIR_NAMES = OUR_NAMES | {
    "top_logprobs_num": "logprobs",
    "prompt_top_logprobs_num": "prompt_logprobs",
    "input_ids": "prompt",
    "rid": "request_id",
}


async def adapter_in(engine: GatewayEngine, model: str | None) -> str | None:
    """None for the base. vLLM names an adapter alone, and SGLang after its base and a colon."""
    bases = engine.deployment.served_name, engine.deployment.settings.model
    if model == engine.view.version.adapter:
        return model
    if not model or model in bases:
        return None
    for base in bases:
        if model.startswith(f"{base}:"):
            return model.removeprefix(f"{base}:")
    loaded = (await engine.fresh_view()).version.adapter
    if model != loaded:
        raise HTTPException(404, f"the model {quote(model)} is not served here; this is {quote(loaded or bases[0])}")
    return loaded


async def serving(request: Request, body: GenerationBody) -> GatewayEngine:
    """Leaves in the body's `lora_path` the adapter that either of its fields names."""
    engine = engine_of(request)
    adapter = await adapter_in(engine, body.model)
    if adapter and body.lora_path and adapter != body.lora_path:
        raise InvalidRequestError("model and lora_path name different adapters")
    body.lora_path = adapter or body.lora_path
    return engine


async def samples_for(
    request: Request, prompts: object, body: GenerationBody, id_prefix: str, params: dict[str, Any], **their_names: str
) -> list[Sample]:
    """A refusal names the field as this route does."""
    rid = body.request_id or request.headers.get("x-request-id") or f"{id_prefix}-{uuid.uuid4().hex}"
    options = body.options(rid)
    # A trajectory has no masks, without which such logprobs are of no use.
    engine = engine_of(request)
    if engine.deployment.settings.return_sampling_mask and is_cut(params, engine.limits) and not episode_of(request):
        options["truncated_logprobs"] = True
    try:
        return await read_samples(request, prompts, params, options, body.stream)
    except InvalidRequestError as error:
        names = _THEIR_NAMES | body.grammar_names() | their_names
        names["logprob_start_len"] = "echo" if body.prompt_logprobs is None else "prompt_logprobs"
        message = re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[0]], str(error), count=1)
        raise InvalidRequestError(message) from None


def new_reply(engine: GatewayEngine, body: GenerationBody, **fields: Any) -> Reply:
    return Reply(created=int(time.time()), model=body.lora_path or engine.deployment.served_name, **fields)


async def answer_with(
    request: Request, body: GenerationBody, samples: list[Sample], choices: Choices, head: Reply
) -> Response:
    """`head` has the fields that every event repeats."""
    prompt_ids = samples[0].request.prompt if body.return_token_ids and choices.share_a_prompt else UNSET
    usage = Usage()
    if not body.stream:
        results = await whole_results(request, samples)
        for result in results:
            usage.add(result)
        written = LazyArray(range(len(results)), lambda index: choices.write(index, results[index]))
        whole = replace(head, prompt_token_ids=prompt_ids, choices=written, usage=usage.write())
        if body.prompt_logprobs is not None and choices.share_a_prompt:
            # A sample that was aborted before its first token has none.
            whole.prompt_logprobs = choices.prompt_logprobs(max((each.prompt_scores for each in results), key=len))
        return reply_in_parts(whole)

    wanted = body.stream_options or StreamOptions()

    def render(index: int, piece: Result) -> object:
        nonlocal prompt_ids
        usage.add(piece)
        so_far = usage.write() if wanted.continuous_usage_stats else None
        event = replace(head, prompt_token_ids=prompt_ids, choices=[choices.write(index, piece)], usage=so_far)
        prompt_ids = UNSET  # only the first event carries them
        return event

    def last_events() -> list[object]:
        return [replace(head, usage=usage.write())] if wanted.include_usage else []

    return EventStream(request, samples, render, last_events)
