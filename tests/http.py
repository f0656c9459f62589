"""A plain HTTP client for the gateway."""

import json

import httpx

_client = httpx.Client(timeout=120, limits=httpx.Limits(max_connections=None))


def get(engine, path, **options):
    return _client.get(engine.url + path, **options)


def post(engine, path, **body):
    return _client.post(engine.url + path, json=body)


def events(reply):
    """The events of a stream that ended as it should."""
    *lines, done = reply.text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines if not line.startswith(":")]
