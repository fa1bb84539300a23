"""Keeps long work from stalling an event loop.

A thread would not do: pydantic holds the GIL for the whole of a call. So the work is done in slices.
"""

import asyncio
from weakref import WeakValueDictionary

SLICE_BYTES = 2**16  # This much JSON takes a few milliseconds to read or write.

_locks = WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


async def wait_for_next_slice() -> None:
    """Call this before each slice of work. Each iteration of the loop then runs one slice at most, over all tasks."""
    async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)
