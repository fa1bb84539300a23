"""Wakes a loop that would otherwise sleep until its next poll."""

import asyncio


class Bell:
    """A ring is remembered until it is heard, and many rings are heard as one."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    @property
    def rung(self) -> bool:
        return self._rung.is_set()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, at_most: float) -> None:
        alarm = asyncio.get_running_loop().call_later(at_most, self.ring)
        try:
            await self._rung.wait()
        finally:
            alarm.cancel()
        self._rung.clear()
