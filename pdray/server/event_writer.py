"""Writes server-sent events to one connection."""

import asyncio
import time
from collections.abc import Iterable

from starlette.types import Send

from pdray.server.json_parts import is_time_to_give_way, json_parts

KEEP_ALIVE_SECONDS = 15.0  # proxies commonly cut a connection that is silent for 60 s

_START = {"type": "http.response.start", "status": 200}
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


class EventWriter:
    """The status line goes with the first write, so until then the reply may still be a refusal."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._writing = asyncio.Lock()  # a comment must not land between an event's parts
        self._wrote_at = time.monotonic()

    async def write(self, events: Iterable[object]) -> None:
        """Events that are ready together share a write, which costs more than they do."""
        async with self._writing:
            data = bytearray()
            for event in events:
                data += b"data: "
                for part in json_parts(event):
                    data += part
                    if is_time_to_give_way(data, part):
                        await self._write(bytes(data))
                        data.clear()
                        await asyncio.sleep(0)
                data += b"\n\n"
            if data or not self.has_begun:
                await self._write(bytes(data))

    async def end(self) -> None:
        async with self._writing:
            await self._write(b"data: [DONE]\n\n", more=False)

    async def keep_alive(self) -> None:
        """Writes a comment whenever the stream has been silent for a while. Cancel it before the end."""
        while True:
            await asyncio.sleep(self._wrote_at + KEEP_ALIVE_SECONDS - time.monotonic())
            async with self._writing:
                if time.monotonic() >= self._wrote_at + KEEP_ALIVE_SECONDS:
                    await self._write(b": keep-alive\n\n")

    async def _write(self, data: bytes, more: bool = True) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send(_START | {"headers": list(_HEADERS)})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._wrote_at = time.monotonic()
