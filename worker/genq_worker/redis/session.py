"""A worker's calls to Redis. An outage is logged once and sat out."""

import asyncio
import math
import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq.outages import RETRY_DELAY
from genq_protocol import RedisUnavailable
from genq_protocol.store import Endpoint, Store

_SHORTEST_TIMEOUT = 0.25


class RedisSession:
    def __init__(self, endpoint: Endpoint, log: FilteringBoundLogger, renewal_interval: float) -> None:
        self.store = Store(endpoint)
        # Leases have a connection of their own, so they never wait behind a large call. If it goes silent, it is
        # replaced well before they run out.
        self._lease_store = Store(endpoint, timeout=max(renewal_interval, _SHORTEST_TIMEOUT))
        self._renewal_interval = renewal_interval
        self._log = log
        self._created = time.monotonic()
        self._failing: set[Store] = set()
        self._up_since = -math.inf
        self._answered = self._created  # When the latest call that Redis answered was made.

    @property
    def since_outage(self) -> float:
        return 0.0 if self._failing else time.monotonic() - self._up_since

    @property
    def uptime(self) -> float:
        """There may have been an outage just before this worker started."""
        return min(self.since_outage, time.monotonic() - self._created)

    def answered_within(self, seconds: float) -> bool:
        """A stalled Redis fails no call until that times out."""
        return not self._failing and time.monotonic() - self._answered < seconds

    def note_disruption(self) -> None:
        """Other workers may have lost their leases through no fault of theirs."""
        self._up_since = time.monotonic()

    async def attempt(self, script: str, *blobs: bytes, **arguments: Any) -> Any | None:
        """None, after a pause, if the call failed. It may have run all the same."""
        return await self._attempt(self.store, script, *blobs, **arguments)

    async def attempt_promptly(self, script: str, **arguments: Any) -> Any | None:
        """Like `attempt`, for the small calls that keep leases."""
        began = time.monotonic()
        reply = await self._attempt(self._lease_store, script, **arguments)
        if time.monotonic() - began > self._renewal_interval:
            self.note_disruption()
        return reply

    async def close(self) -> None:
        await asyncio.gather(self.store.close(), self._lease_store.close())

    async def _attempt(self, store: Store, script: str, *blobs: bytes, **arguments: Any) -> Any | None:
        began = time.monotonic()
        try:
            reply = await store.run(script, *blobs, **arguments)
        except RedisUnavailable as error:
            if not self._failing:
                self._log.warning("redis_unavailable", reason=str(error))
            self._failing.add(store)
            await asyncio.sleep(RETRY_DELAY)
            return None
        if store in self._failing:
            self._failing.remove(store)
            self.note_disruption()
            if not self._failing:
                self._log.info("redis_restored")
        self._answered = max(self._answered, began)
        return reply
