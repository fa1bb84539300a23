"""Writes server-sent events."""

import asyncio
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]


class EventStream:
    """The status goes out with the first write, so until then an error can have a status of its own."""

    def __init__(self, send: Send, response_id: str) -> None:
        self.has_begun = False
        self._send = send
        self._headers = [*_HEADERS, (b"x-request-id", response_id.encode())]
        self._turn = asyncio.Lock()
        self._is_quiet = True

    async def write(self, chunks: Iterable[dict[str, Any]]) -> None:
        if events := _events(chunks):
            self._is_quiet = False
            await self._write(events)

    async def end(self, chunks: Iterable[dict[str, Any]]) -> None:
        await self._write(_events(chunks) + b"data: [DONE]\n\n", more=False)

    async def keep_alive(self, interval: float) -> None:
        """Never returns. Proxies and clients hang up on a connection that stays silent."""
        while True:
            await asyncio.sleep(interval)
            if self._is_quiet:
                await self._write(b": waiting\n\n")
            self._is_quiet = True

    async def _write(self, body: bytes, more: bool = True) -> None:
        async with self._turn:
            if not self.has_begun:
                await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})
                self.has_begun = True
            await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _events(chunks: Iterable[dict[str, Any]]) -> bytes:
    # Some clients split lines at U+2028 and the like, so only ASCII is sent.
    return b"".join(b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks)
