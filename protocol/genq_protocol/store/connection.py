"""Runs the Lua scripts over a few shared connections."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from redis import AuthenticationError, OutOfMemoryError, ReadOnlyError, RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.commands.core import AsyncScript
from rq.utils import now, utcformat

from genq_protocol.errors import RedisRefused, RedisUnavailable
from genq_protocol.store import layout, scripts
from genq_protocol.store.subscriptions import Subscriptions

DEFAULT_REDIS_URL = "redis://localhost:6379/0"

_MOST_CONNECTIONS = 5  # One listens, and the rest take turns at commands.
_TIMEOUT = 5


@dataclass(frozen=True)
class Endpoint:
    """Where Redis is. `label` is safe to show: it has no password."""

    label: str
    open_pool: Callable[..., ConnectionPool]

    @classmethod
    def from_url(cls, url: str) -> Self:
        try:
            parts: dict[str, Any] = dict(parse_url(url))
            # An @ past the host is the tail of a password that held a raw /, ? or #.
            valid = url.count("@") == urlsplit(url).netloc.count("@")
        except (ValueError, AttributeError):  # Its message may quote part of a password.
            valid = False
        if not valid:
            raise ValueError(
                "The Redis URL is not valid. It should start with redis://, rediss:// or unix://, "
                "and special characters in a password or a path should be percent-encoded."
            )
        label = parts.get("path") or f"{parts.get('host', 'localhost')}:{parts.get('port', 6379)}"
        parts = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT} | parts
        try:
            BlockingConnectionPool(**parts).make_connection()  # It connects to nothing yet.
        except (TypeError, RedisError) as error:
            raise ValueError(f"The Redis URL has an option that is not valid: {error}") from None
        return cls(label, lambda **required: BlockingConnectionPool(**parts | required))


class Store:
    """Belongs to one event loop. It connects on first use."""

    def __init__(self, endpoint: Endpoint, timeout: float | None = None) -> None:
        """`timeout` is the seconds of silence after which a call fails, in place of the URL's."""
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout} if timeout else {}
        pool = endpoint.open_pool(
            **timeouts,
            max_connections=_MOST_CONNECTIONS,
            timeout=None,
            decode_responses=False,
            protocol=2,
        )
        self.label = endpoint.label
        self.channels = layout.channels(pool.connection_kwargs.get("db", 0))
        self.ever_reached = False
        self.closed = False
        self._redis = Redis.from_pool(pool)
        self.subscriptions = Subscriptions(self._redis)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._scripts: dict[str, AsyncScript] = {}
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def run(self, script: str, *blobs: bytes, **arguments: Any) -> Any:
        """Run lua/<script>.lua, which sees `arguments` as `call` and `blobs` from ARGV[2] on."""
        if self.closed:
            raise RedisUnavailable("The client is closed.")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("An AsyncClient works in one event loop only. Make a new one in this loop.")
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(scripts.source(script, self.channels))
        call = json.dumps(arguments | {"stamp": utcformat(now())}, separators=(",", ":"))
        # redis-py can swallow a cancellation, so the command runs in a task that the caller's never reaches.
        command = asyncio.ensure_future(self._scripts[script](args=[call, *blobs]))
        self._in_flight.add(command)
        command.add_done_callback(self._settled)
        try:
            reply = await asyncio.shield(command)
        except (RedisError, OSError) as error:
            raise self._explained(error) from None
        self.ever_reached = True
        return reply

    async def close(self) -> None:
        self.closed = True
        await self.subscriptions.close()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await self._redis.aclose()

    def _explained(self, error: Exception) -> RedisUnavailable:
        # A server that does not know a command quotes its arguments, and those of AUTH are the password.
        reason = str(error).partition(", with args beginning with")[0]
        if isinstance(error, OutOfMemoryError) or "OOM command not allowed" in reason:
            return RedisRefused(f"Redis at {self.label} is out of memory. Raise its maxmemory, or delete some jobs.")
        if isinstance(error, ReadOnlyError) or "read only replica" in reason:
            return RedisRefused(f"Redis at {self.label} is a read-only replica. Use its primary.")
        if isinstance(error, AuthenticationError):
            reason += " The URL takes them as redis://user:password@host."
        if isinstance(error, ResponseError | AuthenticationError):
            return RedisRefused(f"Redis at {self.label} refused the call: {reason}")
        return RedisUnavailable(f"Redis at {self.label} is unavailable: {reason}")

    def _settled(self, command: asyncio.Task[Any]) -> None:
        self._in_flight.discard(command)
        if not command.cancelled():
            command.exception()  # Its caller may have gone.
