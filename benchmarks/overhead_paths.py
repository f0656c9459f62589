"""The paths that `benchmarks.overhead` measures. It runs on older checkouts too, so it keeps to the public API."""

import asyncio
import http.client
import io
import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil

import pdray

NUM_REQUESTS, NEW_TOKENS = 256, 300
PROMPTS = [[3 + (request + position) % 100 for position in range(8)] for request in range(NUM_REQUESTS)]

Counter = Callable[[], int]
"""Counts the tokens that came, once the clocks have been read."""


def generate(engine: pdray.Engine, new_tokens: int) -> Counter:
    results = engine.generate(PROMPTS, {"max_new_tokens": new_tokens, "ignore_eos": True})
    return lambda: sum(len(result.token_ids) for result in results)


def stream(engine: pdray.Engine, new_tokens: int) -> Counter:
    pieces = engine.stream(PROMPTS, {"max_new_tokens": new_tokens, "ignore_eos": True})
    count = sum(len(piece.token_ids) for piece in pieces)
    return lambda: count


def generate_route(engine: pdray.Engine, new_tokens: int) -> Counter:
    body = {"sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True}, "return_logprob": True}
    replies = _post_all(engine, "/generate", [body | {"input_ids": prompt} for prompt in PROMPTS])
    return lambda: sum(len(json.loads(_body_of(reply))["meta_info"]["output_token_logprobs"]) for reply in replies)


def streamed_completions(engine: pdray.Engine, new_tokens: int) -> Counter:
    body = {"max_tokens": new_tokens, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    replies = _post_all(engine, "/v1/completions", [body | {"prompt": prompt} for prompt in PROMPTS])
    usages = (json.loads(_body_of(reply).split(b"data: ")[-2])["usage"] for reply in replies)
    return lambda: sum(usage["completion_tokens"] for usage in usages)


PATHS = {path.__name__: path for path in (generate, stream, generate_route, streamed_completions)}


def _post_all(engine: pdray.Engine, route: str, bodies: list[dict]) -> list[bytes]:
    """Each on a bare connection of its own. An HTTP library would be slower than the gateway, and hide its cost."""
    address = urlsplit(engine.url)

    async def post(body: str) -> bytes:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"Host: {address.netloc}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"POST {route} HTTP/1.1\r\n{head}\r\nConnection: close\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        return reply

    async def post_all() -> list[bytes]:
        return await asyncio.gather(*(post(json.dumps(body)) for body in bodies))

    return asyncio.run(post_all())


def _body_of(reply: bytes) -> bytes:
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(reply)))
    response.begin()
    assert response.status == 200, reply[:1000]
    return response.read()


def measure(engine: pdray.Engine, path: str, processes: dict[str, psutil.Process]) -> dict[str, float]:
    def clocks() -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}

    before, began = clocks(), time.perf_counter()
    count = PATHS[path](engine, NEW_TOKENS)
    seconds, after = time.perf_counter() - began, clocks()
    num_tokens = count()
    assert num_tokens == NUM_REQUESTS * NEW_TOKENS, num_tokens
    costs = {f"{name}_cpu_us": 1e6 * (after[name] - before[name]) / num_tokens for name in processes}
    return {"tokens_per_second": num_tokens / seconds} | costs


def serve(model: str) -> None:
    settings = {"prefill": 0, "device": "cpu", "dtype": "float32", "max_running_requests": NUM_REQUESTS}
    with pdray.launch(model, port=0, kv_tokens=2 * NUM_REQUESTS * NEW_TOKENS, **settings) as engine:
        port = urlsplit(engine.url).port
        gateway = next(
            each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port
        )
        pids = {"node": engine.nodes()[0]["pid"], "gateway": gateway, "caller": None}
        processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        for path in map(str.strip, sys.stdin):
            for warm_up in PATHS.values() if path == "warm_up" else ():
                warm_up(engine, 4)
            print(json.dumps({} if path == "warm_up" else measure(engine, path, processes)), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
