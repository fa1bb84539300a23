"""One connection to Redis. It fails on silence, never on the total time that a call takes."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from redis import RedisError
from redis.asyncio.connection import DefaultParser
from redis.exceptions import NoScriptError

from genq_protocol.store.endpoint import Endpoint
from genq_protocol.store.silence import SilenceTimer

_PIECE_BYTES = 2**16


class Silence(RedisError):
    """Nothing came from Redis for a whole timeout."""


class _Parser(DefaultParser):  # type: ignore[misc, valid-type]
    """Tells the silence timer of each piece of a reply as it arrives."""

    def __init__(self, timer: SilenceTimer, socket_read_size: int) -> None:
        super().__init__(socket_read_size)
        self._timer = timer

    async def read_from_socket(self) -> None:
        await super().read_from_socket()
        self._timer.note_received()


class Connection:
    """It starts closed, and can be opened again after each `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._timer = SilenceTimer()
        self._redis = endpoint.open_pool(
            socket_timeout=None,  # redis-py's timeouts are on total time.
            socket_connect_timeout=None,
            parser_class=partial(_Parser, self._timer),
            decode_responses=False,
            protocol=2,
        ).make_connection()
        self._transport: asyncio.WriteTransport | None = None
        self._script_hashes: dict[str, bytes] = {}

    @property
    def database(self) -> int:
        return int(self._redis.db)

    @property
    def is_open(self) -> bool:
        return bool(self._redis.is_connected)

    async def was_hung_up(self) -> bool:
        """Whether the server has ended this open connection while it was idle."""
        try:
            return bool(await self._redis.can_read())
        except RedisError:
            return True

    async def open(self) -> None:
        self._script_hashes.clear()  # This may be another server.
        async with self.fail_on_silence(self._endpoint.connect_timeout):
            await self._redis.connect()
        writer = self._redis._writer
        if isinstance(writer, asyncio.StreamWriter):  # fakeredis has no socket.
            self._transport = writer.transport
            _limit_unsent_bytes(writer.get_extra_info("socket"))

    async def close(self) -> None:
        self.abort()
        await self._redis.disconnect(nowait=True)

    async def run_script(self, source: str, arguments: list[str | bytes]) -> Any:
        async with self.fail_on_silence(self._endpoint.timeout):
            if source in self._script_hashes:
                with suppress(NoScriptError):  # After a SCRIPT FLUSH.
                    return await self.call("EVALSHA", self._script_hashes[source], 0, *arguments)
            # Loading comes first, so that a large call is not sent twice.
            self._script_hashes[source] = await self.call("SCRIPT", "LOAD", source)
            return await self.call("EVALSHA", self._script_hashes[source], 0, *arguments)

    async def run_command(self, command: Sequence[str | bytes]) -> Any:
        async with self.fail_on_silence(self._endpoint.timeout):
            return await self.call(*command)

    async def call(self, *command: str | bytes | int) -> Any:
        await self.send(*command)
        return await self.receive()

    async def send(self, *command: str | bytes | int) -> None:
        packed = self._redis.pack_command(*map(_view_if_large, command))
        has_many_pieces = sum(map(len, packed)) > _PIECE_BYTES
        pieces = _in_pieces(packed) if has_many_pieces else [b"".join(packed)]
        for piece in pieces:
            if not self.is_open:  # redis-py would quietly open another.
                raise ConnectionResetError("The connection was closed.")
            await self._redis.send_packed_command(piece, check_health=False)
            if has_many_pieces:
                self._timer.note_sent(len(piece))

    async def receive(self) -> Any:
        return await self._redis.read_response()

    @asynccontextmanager
    async def fail_on_silence(self, seconds: float) -> AsyncIterator[None]:
        """Ends the block with `Silence` once no bytes have moved for this long."""
        deadline = asyncio.timeout(None)

        def give_up() -> None:
            self.abort()
            deadline.reschedule(0)

        self._timer.start(seconds, give_up)
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise Silence(f"It did not answer for {seconds:g} s.") from None
        finally:
            self._timer.stop()

    def abort(self) -> None:
        """Cut the socket at once. An orderly close would wait for the other end, which may be gone."""
        transport, self._transport = self._transport, None
        if transport and not transport.is_closing():
            transport.abort()


def _view_if_large(argument: str | bytes | int) -> str | bytes | int | memoryview:
    """redis-py copies every argument but a view, and a large copy would stall the loop."""
    if isinstance(argument, bytes) and len(argument) > _PIECE_BYTES:
        return memoryview(argument)
    return argument


def _in_pieces(parts: list[bytes]) -> Iterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield bytes(part[start : start + _PIECE_BYTES])


def _limit_unsent_bytes(sock: socket.socket) -> None:
    """Otherwise the kernel takes megabytes at once, and we cannot see them leave."""
    with suppress(AttributeError, OSError):  # Windows lacks the option. So does a unix socket, whose buffer is small.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * _PIECE_BYTES)
