"""OpenAI's routes and vLLM's tokenising ones, as translations onto the Python client."""

from fastapi import APIRouter, Request, Response
from msgspec import structs

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.validation import token_list
from pdray.server.choice_answering import answer_with, new_reply, samples_for, serving
from pdray.server.fields import read_body
from pdray.server.http import documented, engine_of, get, reply
from pdray.server.json_body import work_on_text
from pdray.server.openai_replies import ChatChoices, CompletionChoices
from pdray.server.openai_requests import ChatCompletion, Completion, Detokenize, Tokenize

router = APIRouter()


@get(router, "/v1/models")
async def models(request: Request) -> Response:
    engine = engine_of(request)
    card = {"id": engine.deployment.served_name, "object": "model", "created": 0, "owned_by": "pdray"}
    return reply({"object": "list", "data": [card | {"max_model_len": engine.limits.max_tokens}]})


@router.post("/v1/completions", openapi_extra=documented(Completion, prompt="Once upon a time"))
async def completions(request: Request) -> Response:
    body = await read_body(request, Completion)
    engine = serving(request, body.model)
    samples = await samples_for(request, body.prompt, body, "cmpl", default_max_tokens=16)
    head = new_reply(engine, id=samples[0].request.rid, object="text_completion")
    return await answer_with(request, body, samples, CompletionChoices(body, samples, engine.reader.vocabulary), head)


@router.post(
    "/v1/chat/completions", openapi_extra=documented(ChatCompletion, messages=[{"role": "user", "content": "Hi"}])
)
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatCompletion)
    engine = serving(request, body.model)
    prompt = await work_on_text(request, lambda: _chat_prompt(engine, body), structs.asdict(body))
    samples = await samples_for(
        request, prompt, body, "chatcmpl", engine.limits.max_tokens, top_logprobs_num="top_logprobs"
    )
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = new_reply(engine, id=samples[0].request.rid, object=kind)
    return await answer_with(request, body, samples, ChatChoices(body, samples, engine.reader.vocabulary), head)


@router.post("/tokenize", openapi_extra=documented(Tokenize))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, Tokenize)
    engine = serving(request, body.model)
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
    reader = serving(request, body.model).reader

    def answer() -> Response:
        return reply({"prompt": reader.require_vocabulary().decode(token_list("tokens", body.tokens, reader.limits))})

    return await work_on_text(request, answer, structs.asdict(body))


def _chat_prompt(engine: GatewayEngine, body: ChatCompletion | Tokenize) -> list[int]:
    fields = {
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return engine.reader.encode_chat(body.messages, given | body.chat_template_kwargs)
