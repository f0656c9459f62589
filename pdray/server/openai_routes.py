"""OpenAI's routes and vLLM's tokenising ones, as translations onto the Python client."""

import re
import time
import uuid

from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import UNSET, structs

from pdray.client.gateway_engine import GatewayEngine
from pdray.client.sample import Sample
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.options import Options
from pdray.protocol.results import Result
from pdray.protocol.validation import token_list
from pdray.server.answering import EventStream, read_samples, whole_results
from pdray.server.fields import read_body
from pdray.server.http import documented, engine_of, get, reply
from pdray.server.json_body import work_on_text
from pdray.server.json_parts import LazyArray, reply_in_parts
from pdray.server.openai_replies import ChatChoices, Choices, CompletionChoices, Reply, Usage
from pdray.server.openai_requests import (
    OUR_NAMES,
    ChatCompletion,
    Completion,
    Detokenize,
    GenerationBody,
    StreamOptions,
    Tokenize,
)

router = APIRouter()

_THEIR_NAMES = OUR_NAMES | {"top_logprobs_num": "logprobs", "input_ids": "prompt", "rid": "request_id"}


@get(router, "/v1/models")
async def models(request: Request) -> Response:
    engine = engine_of(request)
    card = {"id": engine.deployment.served_name, "object": "model", "created": 0, "owned_by": "pdray"}
    return reply({"object": "list", "data": [card | {"max_model_len": engine.limits.max_tokens}]})


@router.post("/v1/completions", openapi_extra=documented(Completion, prompt="Once upon a time"))
async def completions(request: Request) -> Response:
    body = await read_body(request, Completion)
    engine, rid = _serving(request, body.model), body.request_id or f"cmpl-{uuid.uuid4().hex}"
    options = body.options(rid)
    options["top_logprobs_num"], options["add_special_tokens"] = body.logprobs, body.add_special_tokens
    if body.echo and body.logprobs is not None:
        options["logprob_start_len"] = 0
    samples = await _samples(request, body.prompt, body, options, default_max_tokens=16)
    choices = CompletionChoices(body, samples, engine.reader.vocabulary)
    return await _answer(request, body, samples, choices, "text_completion")


@router.post(
    "/v1/chat/completions", openapi_extra=documented(ChatCompletion, messages=[{"role": "user", "content": "Hi"}])
)
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatCompletion)
    engine, rid = _serving(request, body.model), body.request_id or f"chatcmpl-{uuid.uuid4().hex}"
    options = body.options(rid)
    options["top_logprobs_num"] = body.top_logprobs
    prompt = await work_on_text(request, lambda: _chat_prompt(engine, body), structs.asdict(body))
    samples = await _samples(request, prompt, body, options, engine.limits.max_tokens)
    choices = ChatChoices(body, samples, engine.reader.vocabulary)
    return await _answer(request, body, samples, choices, "chat.completion.chunk" if body.stream else "chat.completion")


@router.post("/tokenize", openapi_extra=documented(Tokenize))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, Tokenize)
    engine = _serving(request, body.model)
    reader = engine.reader

    def answer() -> Response:
        if body.prompt is None:
            tokens = _chat_prompt(engine, body)
        else:
            tokens = reader.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
        names = reader.require_vocabulary().names(tokens) if body.return_token_strs else None
        return reply(
            {"count": len(tokens), "max_model_len": reader.limits.max_tokens, "tokens": tokens, "token_strs": names}
        )

    return await work_on_text(request, answer, structs.asdict(body))


@router.post("/detokenize", openapi_extra=documented(Detokenize))
async def detokenize(request: Request) -> Response:
    body = await read_body(request, Detokenize)
    reader = _serving(request, body.model).reader

    def answer() -> Response:
        return reply({"prompt": reader.require_vocabulary().decode(token_list("tokens", body.tokens, reader.limits))})

    return await work_on_text(request, answer, structs.asdict(body))


def _serving(request: Request, model: str | None) -> GatewayEngine:
    engine = engine_of(request)
    deployment = engine.deployment
    if model and model not in (deployment.served_name, deployment.settings.model):
        raise HTTPException(404, f"the model {quote(model)} is not served here; this is {deployment.served_name!r}")
    return engine


def _chat_prompt(engine: GatewayEngine, body: ChatCompletion | Tokenize) -> list[int]:
    fields = {
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return engine.reader.encode_chat(body.messages, given | body.chat_template_kwargs)


async def _samples(
    request: Request, prompts: object, body: GenerationBody, options: Options, default_max_tokens: int
) -> list[Sample]:
    try:
        return await read_samples(request, prompts, body.sampling_params(default_max_tokens), options, body.stream)
    except InvalidRequestError as error:
        names = _THEIR_NAMES | ({"top_logprobs_num": "top_logprobs"} if isinstance(body, ChatCompletion) else {})
        message = re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[0]], str(error), count=1)
        raise InvalidRequestError(message) from None


async def _answer(
    request: Request, body: GenerationBody, samples: list[Sample], choices: Choices, kind: str
) -> Response:
    rid, created, model = samples[0].request.rid, int(time.time()), engine_of(request).deployment.served_name
    chat_ids = samples[0].request.prompt if body.return_token_ids and "chat" in kind else UNSET
    usage = Usage()
    if not body.stream:
        results = await whole_results(request, samples)
        for result in results:
            usage.add(result)
        written = LazyArray(range(len(results)), lambda index: choices.write(index, results[index]))
        return reply_in_parts(Reply(rid, kind, created, model, chat_ids, written, usage.write()))

    wanted = body.stream_options or StreamOptions()

    def render(index: int, piece: Result) -> object:
        nonlocal chat_ids
        usage.add(piece)
        so_far = usage.write() if wanted.continuous_usage_stats else None
        event = Reply(rid, kind, created, model, chat_ids, [choices.write(index, piece)], so_far)
        chat_ids = UNSET  # only the first event carries them
        return event

    def last_events() -> list[object]:
        return [Reply(rid, kind, created, model, UNSET, [], usage.write())] if wanted.include_usage else []

    return EventStream(request, samples, render, last_events)
