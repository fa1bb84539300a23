"""Wakes a loop that would otherwise sleep until its next poll."""

import asyncio


class Wakeup:
    """A notification is kept until `wait` returns, and several count as one."""

    def __init__(self) -> None:
        self._notified = asyncio.Event()

    @property
    def is_pending(self) -> bool:
        return self._notified.is_set()

    def notify(self) -> None:
        self._notified.set()

    async def wait(self, at_most: float) -> None:
        alarm = asyncio.get_running_loop().call_later(at_most, self.notify)
        try:
            await self._notified.wait()
        finally:
            alarm.cancel()
        self._notified.clear()
