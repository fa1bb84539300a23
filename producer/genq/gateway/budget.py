"""Bounds the memory that calls take together, by making a call wait until enough is free."""

import asyncio


class Budget:
    """Shares are given in the order that they were asked for, so small ones cannot starve a large one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = size
        self._line = asyncio.Lock()
        self._has_grown = asyncio.Event()

    async def take(self, size: int) -> "Share":
        """A share that is larger than the budget gets all of it."""
        size = min(size, self._size)
        async with self._line:
            while self._free < size:
                self._has_grown.clear()
                await self._has_grown.wait()
            self._free -= size
        return Share(self, size)

    def give_back(self, size: int) -> None:
        self._free += size
        self._has_grown.set()


class Share:
    def __init__(self, budget: Budget, size: int) -> None:
        self._budget = budget
        self._size = size

    def shrink(self, size: int) -> None:
        spare = max(self._size - size, 0)
        self._size -= spare
        self._budget.give_back(spare)

    def release(self) -> None:
        """It is safe to call this again."""
        self.shrink(0)
