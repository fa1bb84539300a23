"""How a reader waits: for a message, for its next poll, or for Redis to come back, until a deadline."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from genq_protocol import RedisUnavailable
from genq_protocol.store import Store
from genq_protocol.store.retries import RETRY_DELAY, retry_through_outage
from genq_protocol.store.wakeup import Wakeup

T = TypeVar("T")

_SHORTEST_CALL = 1.0  # Even `timeout=0` gives Redis this long to answer.
_POLL_INTERVAL = 0.5
_POLLS_PER_SECOND = 500  # The limit for the whole client, however many jobs it follows.


class Deadline:
    def __init__(self, seconds: float | None, what: str) -> None:
        if not isinstance(seconds, int | float | None):
            raise ValueError("timeout: give a number of seconds, or None")
        self._seconds = math.inf if seconds is None else seconds
        self._what = what
        self.restart()

    def restart(self) -> None:
        self._at = time.monotonic() + self._seconds

    @property
    def left(self) -> float:
        return self._at - time.monotonic()

    def missed(self) -> TimeoutError:
        return TimeoutError(f"{self._what} within {self._seconds:g} s. Nothing was cancelled.")

    def remaining(self) -> float:
        """The seconds left. Raises `TimeoutError` if there are none."""
        if (left := self.left) <= 0:
            raise self.missed()
        return left


class Waiter:
    """Sleeps until there is news, the time is up, or a poll is due."""

    def __init__(self, store: Store, deadline: Deadline) -> None:
        self.store = store
        self.deadline = deadline
        self.news = Wakeup()

    @property
    def poll_interval(self) -> float:
        return max(_POLL_INTERVAL, len(self.store.subscriptions) / _POLLS_PER_SECOND)

    async def sleep(self) -> None:
        if self.news.is_pending:  # What has already arrived is read even when the time is up.
            await self.news.wait(0)
        else:
            await self.news.wait(min(self.poll_interval, self.deadline.remaining()))

    async def with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        """Retry `call` during an outage, until the deadline."""

        async def in_time() -> T:
            try:
                async with asyncio.timeout(max(self.deadline.left, _SHORTEST_CALL)):
                    return await call()
            except TimeoutError:
                raise self.deadline.missed() from None
            except RedisUnavailable as error:
                if self.deadline.left < RETRY_DELAY and self.store.ever_reached and not self.store.closed:
                    await asyncio.sleep(self.deadline.left)
                    raise TimeoutError(f"{self.deadline.missed()} {error}") from error
                raise

        return await retry_through_outage(self.store, in_time)
