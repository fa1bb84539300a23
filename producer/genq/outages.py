"""Sits out a Redis outage."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from genq_protocol import RedisUnavailable
from genq_protocol.store import Store

T = TypeVar("T")

OUTAGE_PATIENCE = 60.0
RETRY_DELAY = 0.25


async def outlast(
    store: Store, call: Callable[[], Awaitable[T]], unless: Callable[[RedisUnavailable], bool] = lambda _: False
) -> T:
    """Repeat `call` while Redis is away. It raises at once if Redis was never there, or `unless` says so."""
    give_up = None
    while True:
        try:
            return await call()
        except RedisUnavailable as error:
            # The outage starts at the first failure. The call may have waited long for a connection before that.
            give_up = give_up or time.monotonic() + OUTAGE_PATIENCE
            if store.closed or not store.ever_reached or time.monotonic() > give_up or unless(error):
                raise
        await asyncio.sleep(RETRY_DELAY)
