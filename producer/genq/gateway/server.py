"""Runs the gateway until a signal stops it."""

import gc
import logging
import math
import signal
import sys
from contextlib import suppress

import uvicorn

from genq.gateway.app import make_app
from genq.gateway.settings import GatewaySettings
from genq_protocol.store import Endpoint

_IDLE_CONNECTION = 75  # Seconds. Longer than most proxies keep one, so that they never reuse one as it closes.
_BACKLOG = 8192  # Connections that may wait to be accepted. The kernel has a limit of its own.


def serve(endpoint: Endpoint, settings: GatewaySettings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped.
    _allow_many_connections()
    app = make_app(endpoint, settings)
    gc.freeze()  # What has been imported stays for good, so the collector need not pause the loop to visit it.
    uvicorn.run(
        app,
        host=settings.host,
        port=settings.port,
        backlog=_BACKLOG,
        ws="none",
        log_config=None,
        access_log=False,  # It would show query strings, where some clients put their key.
        timeout_keep_alive=_IDLE_CONNECTION,
        timeout_graceful_shutdown=math.ceil(settings.grace),
    )


def _allow_many_connections() -> None:
    """Each connection is an open file. A process usually starts with a limit of 1,024, which it may raise."""
    if sys.platform == "win32":
        return
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports an unlimited maximum, but refuses to apply it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
