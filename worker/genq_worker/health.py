"""Whether a worker is alive, and whether it takes jobs. Asked from other threads, and free until it is."""

import asyncio
import threading

from genq_worker.link import Link
from genq_worker.presence import Presence
from genq_worker.watchdog import Watchdog


class Health:
    def __init__(self, ready: asyncio.Event, watchdog: Watchdog, link: Link, presence: Presence, lease: float) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # While the worker runs.
        self._ready = ready
        self._watchdog = watchdog
        self._link = link
        self._presence = presence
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
        if self._presence.is_draining:
            return "The worker is draining."
        if not self._link.answered_within(self._lease):
            return "Redis is unavailable."
        if self._presence.redis_is_full:
            return "Redis is out of memory."
        return None if self._ready.is_set() else "The worker is starting."
