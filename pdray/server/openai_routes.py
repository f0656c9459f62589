"""OpenAI's routes and vLLM's tokenising ones, as translations onto the Python client."""

from fastapi import APIRouter, Request, Response
from msgspec import structs

from pdray.client.prompts import is_batch
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.validation import token_list
from pdray.server.chat import Chat, chat_text, read_chat
from pdray.server.chat_messages import MessageWriters
from pdray.server.choice_answering import adapter_in, answer_with, new_reply, samples_for, serving
from pdray.server.episode_call import episode_of
from pdray.server.fields import read_body
from pdray.server.http import documented, engine_of, get, reply
from pdray.server.json_body import work_on_text
from pdray.server.openai_replies import ChatChoices, CompletionChoices
from pdray.server.openai_requests import ChatCompletion, Completion, Detokenize, Tokenize

router = APIRouter()
agent_router = APIRouter()  # these are served under each episode's URL too


@get(agent_router, "/v1/models")
async def models(request: Request) -> Response:
    engine = engine_of(request)
    base, adapter = engine.deployment.served_name, engine.view.version.adapter
    card = {"id": adapter or base, "object": "model", "created": 0, "owned_by": "pdray"}
    card |= {"parent": base} if adapter else {}  # which is not served meanwhile, and so is not listed
    return reply({"object": "list", "data": [card | {"max_model_len": engine.limits.max_tokens}]})


@agent_router.post("/v1/completions", openapi_extra=documented(Completion, prompt="Once upon a time"))
async def completions(request: Request) -> Response:
    body = await read_body(request, Completion)
    engine = await serving(request, body)
    prompt = body.prompt
    if episode := episode_of(request):
        if isinstance(prompt, list) and is_batch(prompt) and len(prompt) == 1:
            (prompt,) = prompt
        if isinstance(prompt, list) and is_batch(prompt):
            raise InvalidRequestError("in an episode, prompt must be one prompt; make a call for each")
        if isinstance(prompt, str):
            prompt = await episode.encode(request, prompt, add_special_tokens=body.add_special_tokens)
    samples = await samples_for(request, prompt, body, "cmpl", body.sampling_params(default_max_tokens=16))
    if episode:
        episode.follow(samples)
    head = new_reply(engine, body, id=samples[0].request.rid, object="text_completion")
    return await answer_with(request, body, samples, CompletionChoices(body, samples, engine.reader.vocabulary), head)


@agent_router.post(
    "/v1/chat/completions", openapi_extra=documented(ChatCompletion, messages=[{"role": "user", "content": "Hi"}])
)
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatCompletion)
    engine = await serving(request, body)
    episode = episode_of(request)

    def read() -> tuple[Chat, list[int]]:
        if episode:
            return read_chat(engine, body, episode.history), []
        chat = read_chat(engine, body)
        return chat, engine.reader.encode(chat.text, add_special_tokens=False)

    chat, prompt = await work_on_text(request, read, structs.asdict(body))
    if episode:
        prompt = await episode.encode(request, chat.text, add_special_tokens=False)
    names = {"top_logprobs_num": "top_logprobs"} | (
        {"ebnf": "the grammar of tools and response_format"} if chat.is_composed else {}
    )
    samples = await samples_for(request, prompt, body, "chatcmpl", chat.params, **names)
    writers = MessageWriters(chat.rules) if chat.rules else None
    if episode:
        episode.follow(samples, writers)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = new_reply(engine, body, id=samples[0].request.rid, object=kind)
    return await answer_with(
        request, body, samples, ChatChoices(body, samples, engine.reader.vocabulary, writers), head
    )


@router.post("/tokenize", openapi_extra=documented(Tokenize))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, Tokenize)
    await adapter_in(engine := engine_of(request), body.model)
    reader = engine.reader

    def answer() -> Response:
        if body.prompt is None:
            tokens = reader.encode(chat_text(engine, body), add_special_tokens=False)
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
    await adapter_in(engine := engine_of(request), body.model)
    reader = engine.reader

    def answer() -> Response:
        return reply({"prompt": reader.require_vocabulary().decode(token_list("tokens", body.tokens, reader.limits))})

    return await work_on_text(request, answer, structs.asdict(body))
