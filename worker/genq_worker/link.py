"""A worker's calls to Redis. An outage is logged once and sat out."""

import asyncio
import math
import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_protocol import RedisUnavailable
from genq_protocol.store import Store

_RETRY_DELAY = 0.25


class Link:
    def __init__(self, store: Store, log: FilteringBoundLogger, stall: float) -> None:
        """A call that takes `stall` seconds counts as an outage."""
        self._stall = stall
        self._store = store
        self._log = log
        self._created = time.monotonic()
        self._up_since: float | None = -math.inf
        self._answered = self._created  # When the latest call that Redis answered was made.

    @property
    def since_outage(self) -> float:
        return 0.0 if self._up_since is None else time.monotonic() - self._up_since

    @property
    def uptime(self) -> float:
        """There may have been an outage just before this worker started."""
        return min(self.since_outage, time.monotonic() - self._created)

    def answered_within(self, seconds: float) -> bool:
        """A stalled Redis fails no call until that times out."""
        return self._up_since is not None and time.monotonic() - self._answered < seconds

    async def attempt(self, script: str, **arguments: Any) -> Any | None:
        """None, after a pause, if the call failed. It may have run all the same."""
        began = time.monotonic()
        try:
            reply = await self._store.run(script, **arguments)
        except RedisUnavailable as error:
            if self._up_since is not None:
                self._log.warning("redis_unavailable", reason=str(error))
            self._up_since = None
            await asyncio.sleep(_RETRY_DELAY)
            return None
        if self._up_since is None:
            self._log.info("redis_restored")
        if self._up_since is None or time.monotonic() - began > self._stall:
            self._up_since = time.monotonic()
        self._answered = began
        return reply
