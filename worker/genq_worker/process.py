"""Runs a worker as the whole of its process."""

import asyncio
import os
import signal
import sys
from typing import TYPE_CHECKING

from structlog.typing import FilteringBoundLogger

if TYPE_CHECKING:
    from genq_worker.service import Worker

# A step gives up the GIL hundreds of times, and waits this long for it each time that a template is being rendered.
_GIL_TURN = 0.0002


def serve_until_signalled(worker: "Worker", log: FilteringBoundLogger) -> None:
    """Returns once the worker has drained. If it fails, the process ends with status 1."""

    async def serve() -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.request_stop)
        await worker.run()
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # One more, on the way out, must not spoil the status.
            asyncio.get_running_loop().remove_signal_handler(signal_number)
            signal.signal(signal_number, signal.SIG_IGN)

    sys.setswitchinterval(_GIL_TURN)
    try:
        asyncio.run(serve())
    except ExceptionGroup:
        log.exception("worker_failed")
        os._exit(1)  # An ordinary exit would wait for a thread that is stuck.
