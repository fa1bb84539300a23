"""Sends the response to a call, whole or as server-sent events."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from genq.gateway.encoding import in_slices, json_fragments
from genq.pacing import wait_for_next_slice

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back.
]
_DONE = b"data: [DONE]\n\n"

Chunks = Sequence[dict[str, Any]]


class Writer:
    """The status goes out with the first write, so until then an error can have a status of its own."""

    def __init__(self, send: Send, response_id: str) -> None:
        self.has_begun = False
        self._send = send
        self._id_header = (b"x-request-id", response_id.encode())
        self._writing = asyncio.Lock()
        # A task may be cancelled halfway through a large event. The next write sends the rest first.
        self._unsent: deque[bytes] = deque()
        self._is_quiet = True

    async def send_whole(self, status: int, body: list[bytes]) -> None:
        length = sum(map(len, body))
        await self._begin(status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)])
        self._unsent.extend(body)
        await self._flush(is_last=True)

    async def send_events(self, chunks: Chunks) -> None:
        if chunks:
            self._is_quiet = False
            await self._stream(_events(chunks))

    async def end_events(self, chunks: Chunks) -> None:
        await self._stream(iter([*_events(chunks), _DONE]), is_last=True)

    async def keep_alive(self, interval: float) -> None:
        """Never returns. Proxies and clients hang up on a connection that stays silent."""
        while True:
            await asyncio.sleep(interval)
            if self._is_quiet:
                await self._stream(iter([b": waiting\n\n"]))
            self._is_quiet = True

    async def _stream(self, fragments: Iterator[bytes], is_last: bool = False) -> None:
        async with self._writing:
            slices = await in_slices(fragments)
            if not self.has_begun:
                await self._begin(200, _STREAM_HEADERS)
            self._unsent.extend(slices)
            await self._flush(is_last)

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers, self._id_header]})
        self.has_begun = True

    async def _flush(self, is_last: bool) -> None:
        while self._unsent:
            has_more = len(self._unsent) > 1 or not is_last
            await self._send({"type": "http.response.body", "body": self._unsent[0], "more_body": has_more})
            self._unsent.popleft()
            if self._unsent:
                await wait_for_next_slice()  # A send to a quick reader never waits, so nothing else would run.


def _events(chunks: Chunks) -> Iterator[bytes]:
    # Some clients split lines at U+2028 and the like, so only ASCII is sent.
    for chunk in chunks:
        yield b"data: "
        if any(choice["logprobs"] for choice in chunk.get("choices", ())):
            yield from json_fragments(chunk, only_ascii=True)
        else:
            yield to_json(chunk, ensure_ascii=True)  # Most chunks are small, and one call is quicker.
        yield b"\n\n"
