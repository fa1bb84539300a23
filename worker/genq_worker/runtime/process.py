"""Runs a worker as the whole of its process."""

import asyncio
import faulthandler
import gc
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from structlog.typing import FilteringBoundLogger

if TYPE_CHECKING:
    from genq_worker.service import Worker

# A step gives up the GIL hundreds of times, and waits this long for it each time that a template is being rendered.
_GIL_SWITCH_INTERVAL = 0.0002
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # With the default of 700, every step of a large batch would set one off.
_BACKSTOP_MARGIN = 5


def serve_and_exit(worker: "Worker", log: FilteringBoundLogger) -> NoReturn:
    """The status is 0 once the worker has drained, and 1 if it fails."""

    async def serve() -> NoReturn:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.request_stop)
        _postpone_backstop(worker.settings.step_timeout + _BACKSTOP_MARGIN)
        # An ordinary exit would wait for any thread that is stuck.
        try:
            await worker.run()
        except (ExceptionGroup, RuntimeError):
            log.exception("worker_failed")
            os._exit(1)
        os._exit(0)

    # The model's libraries leave about a million objects. A full collection would stop every thread to look at them.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
    asyncio.run(serve())


def _postpone_backstop(seconds: float) -> None:
    """Code that hangs while it holds the GIL stops the watchdog too. faulthandler needs no GIL, and exits with 1."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    asyncio.get_running_loop().call_later(1, _postpone_backstop, seconds)
