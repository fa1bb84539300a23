"""Tells a dead connection from a slow one."""

import asyncio
from collections.abc import Callable

# Silence is counted in ticks of a timer, not read from the clock. A tick that comes late still counts as one, so time
# in which our own loop was busy or our process was stopped is not held against Redis.
_TICKS_PER_TIMEOUT = 40

# Bytes that have left us may wait in a proxy's buffers, where we cannot see them move. They get time to arrive.
_SLOWEST_BYTES_PER_SECOND = 2**19
_MOST_BUFFERED_BYTES = 2**23


class SilenceTimer:
    """Calls back once a connection has shown no sign of life for too long."""

    def __init__(self) -> None:
        self._silent_seconds = 0.0
        self._unanswered_bytes = 0
        self._next_tick: asyncio.TimerHandle | None = None

    def start(self, timeout: float, on_silence: Callable[[], None]) -> None:
        self.note_received()
        self._schedule(timeout, on_silence)

    def stop(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()

    def note_received(self) -> None:
        self._silent_seconds = 0.0
        self._unanswered_bytes = 0

    def note_sent(self, size: int) -> None:
        """Call this only for the pieces of a large call. Even a dead connection accepts a small call."""
        self._silent_seconds = 0.0
        self._unanswered_bytes += size

    def _schedule(self, timeout: float, on_silence: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._next_tick = loop.call_later(timeout / _TICKS_PER_TIMEOUT, self._tick, timeout, on_silence)

    def _tick(self, timeout: float, on_silence: Callable[[], None]) -> None:
        self._silent_seconds += timeout / _TICKS_PER_TIMEOUT
        time_to_arrive = min(self._unanswered_bytes, _MOST_BUFFERED_BYTES) / _SLOWEST_BYTES_PER_SECOND
        if self._silent_seconds > timeout + time_to_arrive:
            on_silence()
        else:
            self._schedule(timeout, on_silence)
