"""Where Redis is, and how long to wait for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, ConnectionPool
from redis.asyncio.connection import parse_url

DEFAULT_REDIS_URL = "redis://localhost:6379/0"

_DEFAULT_TIMEOUT = 5.0


@dataclass(frozen=True)
class Endpoint:
    """`label` is safe to show: it has no password. The timeouts are seconds of silence."""

    label: str
    open_pool: Callable[..., ConnectionPool]
    timeout: float = _DEFAULT_TIMEOUT
    connect_timeout: float = _DEFAULT_TIMEOUT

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
        try:
            BlockingConnectionPool(**parts).make_connection()  # It connects to nothing yet.
        except (TypeError, RedisError) as error:
            raise ValueError(f"The Redis URL has an option that is not valid: {error}") from None
        timeout = parts.get("socket_timeout", _DEFAULT_TIMEOUT)
        connect_timeout = parts.get("socket_connect_timeout", timeout)
        if not (timeout > 0 and connect_timeout > 0):
            raise ValueError("The Redis URL has an option that is not valid: a timeout must be above 0.")
        return cls(label, lambda **required: BlockingConnectionPool(**parts | required), timeout, connect_timeout)
