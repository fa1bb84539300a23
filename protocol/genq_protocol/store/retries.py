"""Retries a call to Redis during an outage. A call whose reply was lost may have run, so it must be safe to repeat.

A library such as tenacity would replace only this short loop, and would add microseconds to every call that succeeds.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from genq_protocol.errors import RedisUnavailable
from genq_protocol.store.store import Store

T = TypeVar("T")

RETRY_DELAY = 0.25
LONGEST_OUTAGE = 60.0


class Outage(NamedTuple):
    """How a call has failed so far."""

    error: RedisUnavailable  # The latest.
    failures: int
    seconds: float  # Since the first failure. The call may have waited a long time before that.


async def retry(
    call: Callable[[], Awaitable[T]], gives_up: Callable[[Outage], bool], first_delay: float = RETRY_DELAY
) -> T:
    """Repeat `call` until Redis answers it. If `gives_up` returns true after a failure, raise that failure."""
    failures = 0
    began = 0.0
    while True:
        try:
            return await call()
        except RedisUnavailable as error:
            failures += 1
            if failures == 1:
                began = time.monotonic()
            if gives_up(Outage(error, failures, time.monotonic() - began)):
                raise
        await asyncio.sleep(first_delay if failures == 1 else RETRY_DELAY)


async def retry_until(
    call: Callable[[], Awaitable[T]],
    stop: Callable[[], bool],
    unless: Callable[[RedisUnavailable], bool] = lambda _: False,
) -> T | None:
    """Repeat `call` with no time limit. Return None if `stop`, which is checked before each try, returns true.

    An error for which `unless` returns true is raised at once.
    """

    async def call_unless_stopped() -> T | None:
        return None if stop() else await call()

    return await retry(call_unless_stopped, lambda outage: unless(outage.error))


async def retry_through_outage(
    store: Store, call: Callable[[], Awaitable[T]], unless: Callable[[RedisUnavailable], bool] = lambda _: False
) -> T:
    """Repeat `call` for up to `LONGEST_OUTAGE` seconds.

    The error is raised at once if the store is closed or has never reached Redis, or if `unless` returns true for it.
    """

    def gives_up(outage: Outage) -> bool:
        return store.closed or not store.ever_reached or outage.seconds > LONGEST_OUTAGE or unless(outage.error)

    return await retry(call, gives_up)
