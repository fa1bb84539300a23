"""Runs torch work other than a step on a thread that ends with the work.

A thread that has run a parallel operation keeps its team of OpenMP threads for as long as it lives. With more of those
than cores, GNU OpenMP stops spinning between kernels, and every kernel of every step waits for a thread to wake.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_temporary_thread(work: Callable[[], T]) -> Future[T]:
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="genq-passing", daemon=True).start()
    return outcome
