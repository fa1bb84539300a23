"""Wakes a loop that would otherwise sleep until its next poll."""

import asyncio


class Wakeup:
    """A notification is kept until `wait` returns, and several count as one. One task waits at a time.

    A stream waits once for each event, and most waits are cut short. So the alarm is not set anew for each wait: one
    that rings early sets the next.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._sleep: asyncio.Future[None] | None = None
        self._sleep_ends = 0.0
        self._alarm: asyncio.TimerHandle | None = None

    def notify(self) -> None:
        self.is_pending = True
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    def clear(self) -> None:
        self.is_pending = False

    async def wait(self, at_most: float) -> None:
        if not self.is_pending:
            loop = asyncio.get_running_loop()
            self._sleep = loop.create_future()
            self._sleep_ends = loop.time() + at_most
            if not self._alarm or self._alarm.when() > self._sleep_ends:
                self._set_alarm()
            await self._sleep
        self.clear()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_at(self._sleep_ends, self._ring, self._sleep_ends)

    def _ring(self, set_for: float) -> None:
        self._alarm = None
        if not self._sleep or self._sleep.done():
            return
        if set_for < self._sleep_ends:
            self._set_alarm()
        else:
            self.notify()
