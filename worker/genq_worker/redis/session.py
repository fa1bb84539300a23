"""A worker's connections to Redis, and what they have seen of outages. Each outage is logged once."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import EngineInfo
from genq_protocol import RedisUnavailable
from genq_protocol.store import Endpoint, Store
from genq_protocol.store.retries import RETRY_DELAY
from genq_worker.settings import WorkerSettings

_SHORTEST_TIMEOUT = 0.25


async def attempt(call: Awaitable[Any]) -> Any | None:
    """One try, for a loop that builds its next call afresh. Returns None, after a pause, if the call failed."""
    try:
        return await call
    except RedisUnavailable:
        await asyncio.sleep(RETRY_DELAY)
        return None


class RedisSession:
    def __init__(
        self, endpoint: Endpoint, settings: WorkerSettings, engine_info: EngineInfo, log: FilteringBoundLogger
    ) -> None:
        self.store = Store(endpoint)
        # Leases have a connection of their own, so they never wait behind a large call. If it goes silent, it is
        # replaced well before they run out.
        self._lease_store = Store(endpoint, timeout=max(settings.renewal_interval, _SHORTEST_TIMEOUT))
        self._settings = settings
        self._engine_info = engine_info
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
        """Seconds for which Redis is known to have been up. It may have been down just before this worker started."""
        return min(self.since_outage, time.monotonic() - self._created)

    def answered_within(self, seconds: float) -> bool:
        """A call to a stalled Redis fails only when it times out, so the last answer must also be recent."""
        return not self._failing and time.monotonic() - self._answered < seconds

    def note_disruption(self) -> None:
        """Other workers may have lost their leases through no fault of theirs."""
        self._up_since = time.monotonic()

    def describe_worker(self) -> dict[str, Any]:
        """The arguments that a script needs in order to compare this worker with the rest of the fleet."""
        return {
            "worker": self._settings.name,
            "fingerprint": self._engine_info.fingerprint,
            "size": self._engine_info.size._asdict(),
            "recovering": self.since_outage < self._settings.lease,
        }

    async def call(self, script: str, *blobs: bytes, **arguments: Any) -> Any:
        """If this raises `RedisUnavailable`, the script may have run all the same."""
        return await self._call(self.store, script, *blobs, **arguments)

    async def call_promptly(self, script: str, **arguments: Any) -> Any:
        """Like `call`, for the small calls that keep leases."""
        began = time.monotonic()
        reply = await self._call(self._lease_store, script, **arguments)
        if time.monotonic() - began > self._settings.renewal_interval:
            self.note_disruption()
        return reply

    async def close(self) -> None:
        await asyncio.gather(self.store.close(), self._lease_store.close())

    async def _call(self, store: Store, script: str, *blobs: bytes, **arguments: Any) -> Any:
        began = time.monotonic()
        try:
            reply = await store.run(script, *blobs, **arguments)
        except RedisUnavailable as error:
            if not self._failing:
                self._log.warning("redis_unavailable", reason=str(error))
            self._failing.add(store)
            raise
        if store in self._failing:
            self._failing.remove(store)
            self.note_disruption()
            if not self._failing:
                self._log.info("redis_restored")
        self._answered = max(self._answered, began)
        return reply
