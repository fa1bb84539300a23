"""Lets calls that are made at the same moment share one run of their script.

A run has a fixed cost, here and in Redis, that is larger than the work of one submit or one read. No call waits for
others: it joins a run only if that run has not been sent yet.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

# These scripts get their callers' arguments as the list `call.callers`, and return a list of replies in that order.
# A script may stop early, but it always answers the first caller.
SHARED_SCRIPTS = ("read", "status", "submit")

# Redis serves nobody else while a script runs, so a run takes no more callers than fit in these limits.
_MOST_CALLERS = 64
_MOST_BYTES = 2**16


class SharedRun:
    def __init__(self, start: Callable[["SharedRun"], asyncio.Task[Any]]) -> None:
        """`start` makes the task that sends this run. That task calls `seal` once it has a connection."""
        self._callers: list[str] = []
        self._blobs: list[bytes] = []
        self._size = 0
        self._is_sealed = False
        self.task = start(self)

    def has_room_for(self, arguments: str, blobs: Sequence[bytes]) -> bool:
        if self._is_sealed or self.task.done():
            return False
        return len(self._callers) < _MOST_CALLERS and self._size + _size_of(arguments, blobs) <= _MOST_BYTES

    def join(self, arguments: str, blobs: Sequence[bytes]) -> int:
        """`arguments` is JSON. Returns the index of this caller's reply."""
        self._callers.append(arguments)
        self._blobs += blobs
        self._size += _size_of(arguments, blobs)
        return len(self._callers) - 1

    def seal(self, stamp: str) -> list[str | bytes]:
        """Takes no more callers, and returns the script's ARGV."""
        self._is_sealed = True
        callers = ",".join(self._callers)
        return [f'{{"stamp":"{stamp}","callers":[{callers}]}}', *self._blobs]


def _size_of(arguments: str, blobs: Sequence[bytes]) -> int:
    return len(arguments) + sum(map(len, blobs))
