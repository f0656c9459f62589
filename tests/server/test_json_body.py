import asyncio
import itertools
import json
import random

import pytest
from fastapi import FastAPI, HTTPException, Request

from pdray.protocol.errors import InvalidRequestError
from pdray.server import json_body
from pdray.server.json_body import Turns, read_json

CHUNK = 1 << 16


def new_app():
    app = FastAPI()
    app.state.turns = Turns()
    return app


def request_of(app, chunks):
    """Once the chunks run out without an empty one, the sender has gone silent."""

    async def receive():
        if (chunk := next(chunks, None)) is None:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    return Request({"type": "http", "app": app, "headers": []}, receive)


def cut(body, size=CHUNK):
    return iter([*(body[start : start + size] for start in range(0, len(body), size)), b""])


def read(chunks):
    return asyncio.run(read_json(request_of(new_app(), chunks)))


@pytest.mark.parametrize(
    ("item", "limit"),
    [
        (b'"",', "524,288 strings"),
        (b"[],", "262,144 lists and objects"),
        (b"0,", "8,388,608 items"),
        (b"9" * 4000 + b",", "over 512 digits"),
    ],
    ids=["strings", "lists", "numbers", "digits"],
)
def test_a_body_of_tiny_items_is_refused_before_it_has_arrived(item, limit):
    chunks = cut(b'{"a": [' + item * (30_000_000 // len(item)))
    with pytest.raises((HTTPException, InvalidRequestError), match=limit):
        read(chunks)
    assert len(list(chunks)) > 100


def test_a_batch_of_long_prompts_that_fills_a_body_is_read():
    fields = {"input_ids": [list(range(90_000, 150_000))] * 70}
    body = json.dumps(fields).encode()
    assert len(body) > 31 << 20
    assert read(cut(body)) == fields


def test_only_what_lies_outside_strings_counts_however_the_body_is_cut(monkeypatch):
    generator = random.Random(0)
    for _ in range(30):
        texts = ["".join(generator.choices('\\\\""[{,é', k=generator.randrange(12))) for _ in range(5)]
        fields = {"a": [[text] for text in texts]}
        body, size = json.dumps(fields).encode(), generator.randrange(1, 9)
        edges = {"MAX_STRINGS": 6, "MAX_CONTAINERS": 7, "MAX_ITEMS": 5, "MAX_NESTING": 3}
        for name, edge in edges.items():
            with monkeypatch.context() as patch:
                patch.setattr(json_body, name, edge)
                assert read(cut(body, size)) == fields
                patch.setattr(json_body, name, edge - 1)
                with pytest.raises((HTTPException, InvalidRequestError)):
                    read(cut(body, size))


def test_few_large_bodies_are_held_at_once_and_silent_senders_lose_their_turn(monkeypatch):
    monkeypatch.setattr(json_body, "_UPLOAD_SECONDS", 0.3)
    large = json.dumps({"text": "a" * (4 << 20)}).encode()

    async def crowd():
        app, behind = new_app(), cut(large)
        silent = [asyncio.create_task(read_json(request_of(app, iter([large[: 2 << 20]])))) for _ in range(4)]
        waiting = asyncio.create_task(read_json(request_of(app, (sent.append(part) or part for part in behind))))
        await asyncio.sleep(0)
        assert len(sent) == (1 << 20) // CHUNK + 1
        assert await read_json(request_of(app, cut(b'{"text": "small"}'))) == {"text": "small"}
        assert await waiting == json.loads(large)
        return [error.status_code for error in await asyncio.gather(*silent, return_exceptions=True)]

    sent = []
    assert asyncio.run(crowd()) == [408] * 4


def test_a_crowd_of_long_prompts_is_decoded_in_bursts_between_which_the_loop_runs(monkeypatch):
    monkeypatch.setattr(json_body.time, "thread_time", itertools.count(step=0.011).__next__)
    body = json.dumps({"input_ids": [123_456] * 4000}).encode()

    async def crowd():
        app, seen = new_app(), set()
        calls = [asyncio.create_task(read_json(request_of(app, cut(body)))) for _ in range(15)]
        while 15 not in seen:
            await asyncio.sleep(0)
            seen.add(sum(call.done() for call in calls))
        return seen

    assert asyncio.run(crowd()) == {5, 10, 15}
