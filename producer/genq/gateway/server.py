"""Runs the gateway until a signal stops it."""

import logging
import math
import signal
import sys

import uvicorn

from genq.gateway.app import make_app
from genq.gateway.settings import GatewaySettings
from genq_protocol.store import Endpoint

_IDLE_CONNECTION = 75  # Seconds. Longer than most proxies keep one, so that they never reuse one as it closes.


def serve(endpoint: Endpoint, settings: GatewaySettings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped.
    uvicorn.run(
        make_app(endpoint, settings),
        host=settings.host,
        port=settings.port,
        ws="none",
        log_config=None,
        access_log=False,  # It would show query strings, where some clients put their key.
        timeout_keep_alive=_IDLE_CONNECTION,
        timeout_graceful_shutdown=math.ceil(settings.grace),
    )
