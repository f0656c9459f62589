"""The server under test, as it is reached over HTTP."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TypeVar

import httpx
import msgspec
from msgspec import Struct

from pdray.bench.timings import TimedReply
from pdray.protocol.errors import PdrayError, quote

_COMPLETIONS = "/v1/completions"
_UPDATE = "/update_weights_from_disk"

T = TypeVar("T")


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class _Choice(Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


class _Outcome(Struct):
    success: bool
    message: str = ""


class HttpServer:
    """Whatever would make a figure wrong raises `PdrayError`. Nothing is retried."""

    def __init__(self, client: httpx.AsyncClient, model: str | None, checkpoint: str | None, admin_key: str) -> None:
        self.model = model
        self._client, self._checkpoint, self._admin_key = client, checkpoint, admin_key

    async def find_model(self) -> None:
        async with self._request("GET", "/v1/models") as response:
            names = [model.id for model in _decode(await response.aread(), _Models, "/v1/models").data]
        if len(names) != 1:
            raise PdrayError(f"the server lists the models {quote(names)}; name one with --model")
        self.model = names[0]

    async def complete(self, prompt: list[int], new_tokens: int, begun: asyncio.Event | None = None) -> TimedReply:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 1,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals, token_ids, usage, finish = list[float](), list[int](), None, None
        sent = time.perf_counter()
        async with self._request("POST", _COMPLETIONS, body) as response:
            async for line in _lines(response):
                if not line.startswith(b"data:") or (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    continue
                now, event = time.perf_counter(), _decode(data, _Event, _COMPLETIONS)
                if event.error:
                    raise PdrayError(f"a stream failed: {quote(str(event.error))}")
                usage = event.usage or usage
                for choice in event.choices:
                    arrivals += [now] * (len(choice.token_ids or ()) or bool(choice.text))
                    token_ids += choice.token_ids or ()
                    finish = choice.finish_reason or finish
                if finish and not arrivals:  # its tokens had no text
                    arrivals.append(now)
                if begun and arrivals:
                    begun.set()
        if not (usage and finish):
            raise PdrayError(f"{_COMPLETIONS} did not stream tokens, then a finish_reason and its usage")
        if usage.completion_tokens != new_tokens:
            raise PdrayError(
                f"a request ended with {quote(finish)} after {usage.completion_tokens:,} of {new_tokens:,} tokens; the "
                f"server must honour ignore_eos, and have room for them after a prompt of {len(prompt):,}"
            )
        return TimedReply(
            sent=sent,
            arrivals=arrivals,
            ended=time.perf_counter(),
            prompt_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
            token_ids=token_ids,
        )

    async def update_weights(self) -> None:
        async with self._request("POST", _UPDATE, {"model_path": self._checkpoint}, self._admin_key) as response:
            outcome = _decode(await response.aread(), _Outcome, _UPDATE)
        if not outcome.success:
            raise PdrayError(f"the update was refused: {quote(outcome.message)}")

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None, key: str = ""
    ) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream(method, path, json=body, headers=_bearer(key)) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise PdrayError(_refusal(path, response))
                yield response
        except httpx.ConnectError as error:
            raise PdrayError(f"cannot reach {self._client.base_url}: {error}") from None
        except httpx.TimeoutException:
            raise PdrayError(f"{path} was silent for {self._client.timeout.read:g} s; see --timeout") from None
        except httpx.HTTPError as error:
            raise PdrayError(f"{path} broke off: {error!r}") from None


@contextlib.asynccontextmanager
async def reach(
    url: str,
    *,
    model: str | None,
    timeout: float,
    checkpoint: str | None = None,
    api_key: str = "",
    admin_key: str = "",
) -> AsyncIterator[HttpServer]:
    # No connection is kept, as the server may close an idle one just as it is used again. A proxy would be timed too.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=url, headers=_bearer(api_key), timeout=timeout, limits=limits, trust_env=False
    ) as client:
        server = HttpServer(client, model, checkpoint, admin_key)
        if model is None:
            await server.find_model()
        yield server


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own also end at Unicode's line separators, which a token's text may hold."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


def _bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _decode(data: bytes, shape: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise PdrayError(f"cannot read the reply of {path}, {quote(data)}: {error}") from None


def _refusal(path: str, response: httpx.Response) -> str:
    if response.status_code in (401, 403):
        variable = "PDRAY_ADMIN_KEY" if path == _UPDATE else "PDRAY_API_KEY"
        return f"{path} answered {quote(response.text)}; to send a key, set {variable} and pass --send-keys"
    if response.status_code in (404, 405) and path == _UPDATE:
        return f"the server lacks {_UPDATE}, which pdray and SGLang have; run the other workloads against it"
    return f"{path} answered {response.status_code}: {quote(response.text)}"
