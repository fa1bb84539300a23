"""Notices work on another thread that has stopped moving. Otherwise the jobs' leases would be renewed for ever."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from genq_protocol import GenqError
from genq_protocol.store.wakeup import Wakeup

_TICKS = 20  # In one timeout.


class WorkerStuck(GenqError):
    """A thread cannot be stopped, so the process has to end."""


class Watchdog:
    """It counts its own ticks and not the clock, so time that the whole process spent frozen does not count."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._ticks = 0
        self._watched: dict[int, tuple[str, int]] = {}  # By thread: what it is doing, and since which tick.
        self._stopped = Wakeup()
        self._stopping = False

    @property
    def why_stuck(self) -> str | None:
        for what, since in self._watched.copy().values():
            if self._ticks - since > _TICKS:
                return f"{what} made no progress in {self._timeout:g} s. See --step-timeout."
        return None

    @contextmanager
    def watching(self, what: str) -> Iterator[None]:
        self._watched[threading.get_ident()] = what, self._ticks
        try:
            yield
        finally:
            del self._watched[threading.get_ident()]

    def note_progress(self) -> None:
        what, _ = self._watched[threading.get_ident()]
        self._watched[threading.get_ident()] = what, self._ticks

    def stop(self) -> None:
        self._stopping = True
        self._stopped.notify()

    async def run(self) -> None:
        while not self._stopping:
            await self._stopped.wait(self._timeout / _TICKS)
            self._ticks += 1
            if reason := self.why_stuck:
                raise WorkerStuck(reason)
