"""What OpenAI's routes write for given tokens, with byte-level and SentencePiece tokenizers."""

import asyncio
import json
import random
import tracemalloc
from functools import reduce
from itertools import pairwise

import pytest

from pdray.protocol.requests import FinishReason, Version
from pdray.protocol.results import join
from pdray.server import event_writer
from pdray.server.event_writer import EventWriter
from pdray.server.json_parts import PART_BYTES, LazyArray, json_parts, reply_in_parts
from pdray.server.openai_replies import ChatChoices, CompletionChoices
from pdray.server.openai_requests import ChatCompletion, Completion
from tests.outputs import output, reader_for, score_row
from tests.trained_tokenizers import KINDS, random_tokens, train_tokenizer

LENGTH = FinishReason("length")


@pytest.fixture(scope="module", params=KINDS)
def reader(request):
    return reader_for(train_tokenizer(request.param))


def rows(tokens, top):
    return [score_row((-1.0, token), *((-1.0 if other == token else -2.0, other) for other in top)) for token in tokens]


def written(reader, prompt, tokens, top=(), *, chat=False, echo=False, stream=False, finish=LENGTH, **params):
    """The choices for a sample whose likeliest tokens are `top` at every position."""
    options = {"top_logprobs_num": len(top), "logprob_start_len": 0 if echo else None}
    (sample,) = samples = reader.read(prompt, params, options, stream=stream)
    batches = [[token] for token in tokens] if stream else [tokens]
    pieces = [
        sample.piece_for(
            output(
                batch,
                finish if count == len(batches) else None,
                output_scores=rows(batch, top),
                prompt_scores=rows(sample.request.prompt[1:], top) if echo and count == 1 else None,
            )
        )
        for count, batch in enumerate(batches, start=1)
    ]
    if chat:
        choices = ChatChoices(ChatCompletion(messages=[], logprobs=True, stream=stream), samples, reader.vocabulary)
    else:
        choices = CompletionChoices(Completion(prompt=prompt, logprobs=len(top), echo=echo), samples, reader.vocabulary)
    return [json.loads(b"".join(json_parts(choices.write(0, piece)))) for piece in pieces]


def test_tokens_that_differ_by_a_space_have_keys_of_their_own():
    reader = reader_for(tokenizer := train_tokenizer("sentencepiece"))
    prompt, top = reader.encode("go so no", add_special_tokens=False), list(map(tokenizer.token_to_id, ["▁no", "no"]))
    (choice,) = written(reader, prompt, top[:1], top, echo=True)
    assert choice["logprobs"]["top_logprobs"][-1] == {" no": -1.0, "no": -2.0}
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"] == "go so no no"


def test_offsets_count_characters_and_not_their_parts(reader):
    *prompt, last = reader.encode("鳥類 🦩: yes", add_special_tokens=False)
    (choice,) = written(reader, prompt, [last], echo=True)
    assert choice["text"] == "鳥類 🦩: yes"
    assert (choice["logprobs"]["tokens"][-1], choice["logprobs"]["text_offset"][-1]) == (" yes", 5)


def test_a_skipped_token_is_named_and_takes_no_room(reader):
    yes = reader.encode("no yes")[-1]
    (choice,) = written(reader, [yes], [yes, 3, yes, 2], finish=FinishReason("stop", matched=2))
    assert choice["text"] == " yes yes"
    assert choice["logprobs"]["tokens"] == [" yes", "<|im_start|>", " yes", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 4, 4, 8]


def test_completions_spell_any_tokens_as_their_bytes_do(reader):
    rng, vocabulary = random.Random(0), reader.vocabulary
    for _ in range(60):
        prompt, tokens = (random_tokens(rng, vocabulary) for _ in range(2))
        asks = {"top": rng.sample(range(512), 8), "echo": True, "skip_special_tokens": False}
        (choice,), events = (written(reader, prompt, tokens, stream=stream, **asks) for stream in (False, True))
        logprobs, text = choice["logprobs"], choice["text"]

        assert text == vocabulary.decode(prompt) + b"".join(map(vocabulary.bytes_of, tokens)).decode(errors="replace")
        assert "".join(logprobs["tokens"]) == "".join(event["text"] for event in events) == text
        assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:at])) for at in range(len(prompt + tokens))]
        assert logprobs == {name: [item for event in events for item in event["logprobs"][name]] for name in logprobs}
        for token, spelt, top in list(zip(prompt + tokens, logprobs["tokens"], logprobs["top_logprobs"], strict=True))[
            1:
        ]:
            assert (top[spelt], len(top)) == (-1.0, len({token, *asks["top"]}))
            for other in set(asks["top"]) - {token}:
                data = vocabulary.bytes_of(other)
                escaped = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
                assert {data.decode(errors="surrogateescape"), escaped, f"token_id:{other}"} & top.keys()


def test_chat_gives_every_tokens_bytes(reader):
    rng = random.Random(1)
    for _ in range(60):
        tokens, top = random_tokens(rng, reader.vocabulary), rng.sample(range(512), 3)
        (choice,) = written(reader, [100], tokens, top, chat=True, skip_special_tokens=False)
        content = choice["logprobs"]["content"]
        assert (
            b"".join(bytes(entry["bytes"]) for entry in content).decode(errors="replace")
            == choice["message"]["content"]
        )
        assert [bytes(entry["bytes"]) for entry in content[0]["top_logprobs"]] == list(
            map(reader.vocabulary.bytes_of, top)
        )
        assert all(entry["token"] == bytes(entry["bytes"]).decode(errors="replace") for entry in content)


def test_a_model_without_a_tokenizer_spells_ids():
    (choice,) = written(reader_for(None), [7], [8], [9], echo=True)
    assert choice["logprobs"]["top_logprobs"] == [None, {"token_id:9": -2.0, "token_id:8": -1.0}]


def test_a_choice_names_every_version_and_the_cause_of_an_abort():
    (sample,) = samples = reader_for(None).read([7], None, {}, stream=False)
    outputs = output([8, 8]), output([9], FinishReason("abort", message="not finite"), Version(1, "new"))
    result = reduce(join, map(sample.piece_for, outputs), None)
    choice = CompletionChoices(Completion(prompt=[7]), samples, None).write(0, result)
    spans = [{"version": "default", "start": 0, "end": 2}, {"version": "new", "start": 2, "end": 3}]
    assert (choice.weight_version, choice.weight_versions) == ("new", spans)
    assert (choice.finish_reason, choice.abort_message) == ("abort", "not finite")


def test_many_scores_are_written_in_small_parts_and_little_memory():
    reader = reader_for(None)
    (sample,) = samples = reader.read([7], {"max_new_tokens": 512}, {"top_logprobs_num": 256}, stream=False)
    result = sample.piece_for(output([8] * 512, LENGTH, output_scores=rows([8], range(256)) * 512))
    choices = ChatChoices(ChatCompletion(messages=[], logprobs=True), samples, None)
    tracemalloc.start()
    sizes = [len(part) for part in json_parts(choices.write(0, result))]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert max(sizes) < 4 * PART_BYTES < peak < sum(sizes) / 3


@pytest.mark.parametrize("as_events", [False, True])
def test_an_array_that_reads_much_and_writes_little_gives_way(as_events):
    num_rendered, seen, sent = 0, [0], bytearray()

    def render(item):
        nonlocal num_rendered
        num_rendered += 1
        return item

    async def send(message):
        sent.extend(message.get("body", b""))

    async def write():
        array = LazyArray(range(4096), render, 1024)
        if as_events:
            return await EventWriter(send).write([array])
        await reply_in_parts(array).stream_response(send)

    async def watch():
        writing = asyncio.create_task(write())
        while not writing.done():
            await asyncio.sleep(0)
            seen.append(num_rendered)

    asyncio.run(watch())
    assert json.loads(sent.removeprefix(b"data: ")) == list(range(4096)) and len(sent) < PART_BYTES
    assert max(after - before for before, after in pairwise(seen)) <= 256


def test_a_small_reply_states_its_length():
    reply = reply_in_parts(LazyArray(range(100), lambda count: LazyArray(range(count), int, 1), 1))
    assert int(reply.headers["content-length"]) == len(reply.body)


def test_lazy_arrays_nest_and_no_text_passes_for_one():
    value = {"\0": LazyArray(range(3), lambda count: ["\0", LazyArray(range(5000 * count), str, 1)])}
    expected = {"\0": [["\0", [str(item) for item in range(5000 * count)]] for count in range(3)]}
    assert json.loads(b"".join(json_parts(value))) == expected


def test_a_silent_stream_gets_comments_and_none_lands_within_an_event(monkeypatch):
    monkeypatch.setattr(event_writer, "KEEP_ALIVE_SECONDS", 0.01)
    messages = []

    async def send(message):
        messages.append(message)
        await asyncio.sleep(0.02)

    async def stream():
        writer = EventWriter(send)
        keep_alive = asyncio.create_task(writer.keep_alive())
        while len(messages) < 3:
            await asyncio.sleep(0.01)
        await writer.write([LazyArray(range(100_000), int, 1)])
        keep_alive.cancel()
        await writer.end()

    asyncio.run(stream())
    start, *parts = messages
    *comments, event, done, _ = b"".join(part["body"] for part in parts).split(b"\n\n")
    assert (start["status"], set(comments), done) == (200, {b": keep-alive"}, b"data: [DONE]")
    assert json.loads(event.removeprefix(b"data: ")) == list(range(100_000))
