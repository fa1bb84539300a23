"""Runs llguidance's compiler where a deep grammar cannot overflow the stack, which would kill the process.

It recurses once for each rule in a chain of rules. A grammar within the size limit can chain tens of thousands, and
that takes more than a thread's usual 8 MiB.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 256 * 2**20  # Only the pages that are used take memory.
_changing_size = threading.Lock()  # The size is a setting of the whole process.


def on_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "genq-grammar") as thread:
        with _changing_size:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                outcome = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return outcome.result()
