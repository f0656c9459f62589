"""The `openai` package against a real cluster."""

import asyncio

import openai
import pytest
from transformers import AutoTokenizer

from tests.engines import SMOL, TOLERANCE, fresh_prompt
from tests.http import post
from tests.models import Oracle

MESSAGES = [{"role": "user", "content": "Name the capital of France."}]
CHAT = {"model": SMOL, "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 7}
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [SMOL]


def test_chat_uses_the_models_template(client, tokenizer):
    reply = client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True})
    (choice,) = reply.choices

    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", ANSWER, "length")
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(reply.prompt_token_ids), 7)
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) == ANSWER.encode()
    for entry in choice.logprobs.content:
        best, second = entry.top_logprobs
        assert (best.token, best.logprob > second.logprob) == (entry.token, True)


def test_chat_streams_blocking_and_async(smol, client):
    asks = CHAT | {"n": 2, "stop": "ce is", "stream": True, "stream_options": {"include_usage": True}}
    asks["messages"] = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]

    async def awaited():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="unused") as other:
            assert (await other.chat.completions.create(**CHAT)).choices[0].message.content == ANSWER
            return [chunk async for chunk in await other.chat.completions.create(**asks)]

    for *chunks, last in list(client.chat.completions.create(**asks)), asyncio.run(awaited()):
        assert (last.choices, last.usage.completion_tokens) == ([], 10)
        for index in 0, 1:
            choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
            assert "".join(choice.delta.content for choice in choices) == "The capital of Fran"
            assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * 4
            assert [choice.finish_reason for choice in choices] == [None] * 4 + ["stop"]


def test_completions_take_batches_of_token_ids_and_a_seed(client):
    prompts = [fresh_prompt(80), fresh_prompt(3)]
    asks = {"model": SMOL, "prompt": prompts, "n": 2, "seed": 5, "max_tokens": 4}
    extras = {"ignore_eos": True, "top_k": 500, "min_p": 1e-6, "min_tokens": 2, "return_token_ids": True}
    first = client.completions.create(**asks, extra_body=extras)
    *chunks, last = client.completions.create(
        **asks, extra_body=extras, stream=True, stream_options={"include_usage": True}
    )

    assert [choice.prompt_token_ids for choice in first.choices] == [prompts[0]] * 2 + [prompts[1]] * 2
    assert len({tuple(choice.token_ids) for choice in first.choices}) == 4
    for choice in first.choices:
        assert (
            "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == choice.index) == choice.text
        )
    assert (first.usage.prompt_tokens, first.usage.completion_tokens, first.usage.total_tokens) == (83, 16, 99)
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, last)] == [0, 64]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(client, tokenizer, max_tokens):
    text = "The capital of France is"
    (choice,) = client.completions.create(
        model=SMOL, prompt=text, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices
    logprobs, ids = choice.logprobs, tokenizer.encode(choice.text)

    assert choice.text.startswith(text)
    assert len(ids) == 5 + max_tokens
    assert [
        choice.text[offset:][: len(t)] for offset, t in zip(logprobs.text_offset, logprobs.tokens, strict=True)
    ] == [tokenizer.decode(token) for token in ids]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(Oracle(SMOL).logprobs(ids[:1], ids[1:]), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("asks", "message"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "leaves tools out"),
        ({"response_format": {"type": "yaml"}}, "response_format.type must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not 'image_url'"),
        ({"messages": []}, "messages is empty"),
        ({"max_completion_tokens": -1}, "max_tokens must be an integer"),
        ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs must be an integer from 0 to 256"),
        ({"extra_body": {"min_token": 3}}, "did you mean 'min_tokens'"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(client, asks, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        client.chat.completions.create(**CHAT | asks)
    assert caught.value.type == "invalid_request_error"


def test_another_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="'gpt' is not served here"):
        client.completions.create(model="gpt", prompt="a")


def test_tokenize_and_detokenize(smol, tokenizer):
    tokens = post(smol, "/tokenize", prompt="héllo 世界").json()["tokens"]
    assert tokens == tokenizer.encode("héllo 世界")
    assert post(smol, "/detokenize", tokens=tokens).json() == {"prompt": "héllo 世界"}
    chat = post(smol, "/tokenize", messages=MESSAGES, chat_template_kwargs={"add_generation_prompt": False}).json()
    assert chat["tokens"] == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert post(smol, "/detokenize", tokens=[2**63]).status_code == 400
