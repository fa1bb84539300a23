"""Whether a worker is alive, and whether it takes jobs. Other threads ask, and it costs nothing until they do."""

import asyncio
import threading

from genq_worker.redis.heartbeat import Heartbeat
from genq_worker.redis.session import RedisSession
from genq_worker.runtime.watchdog import Watchdog


class Health:
    def __init__(
        self, ready: asyncio.Event, watchdog: Watchdog, session: RedisSession, heartbeat: Heartbeat, lease: float
    ) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # While the worker runs.
        self._ready = ready
        self._watchdog = watchdog
        self._session = session
        self._heartbeat = heartbeat
        self._lease = lease

    def why_dead(self) -> str | None:
        if loop := self.loop:
            ran = threading.Event()
            loop.call_soon_threadsafe(ran.set)
            if not ran.wait(self._lease):  # By now its jobs are being given to other workers.
                return f"The event loop has been stuck for {self._lease:g} s."
        return self._watchdog.why_stuck

    def why_unready(self) -> str | None:
        if reason := self.why_dead():
            return reason
        if self._heartbeat.is_draining:
            return "The worker is draining."
        if not self._session.answered_within(self._lease):
            return "Redis is unavailable."
        if self._heartbeat.redis_is_full:
            return "Redis is out of memory."
        return None if self._ready.is_set() else "The worker is starting."
