"""Keeps long work from stalling an event loop.

A thread would not do: pydantic holds the GIL for the whole of a call. So the work is done in slices.
"""

import asyncio
from weakref import WeakValueDictionary

SLICE_BYTES = 2**16  # This much JSON takes a few milliseconds to read or write.

_turns = WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


async def take_turn() -> None:
    """Wait before a slice of work. The loop runs one slice at most in each round, however many tasks have some."""
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)
