"""The worker's log: JSON lines, or plain lines on a terminal. It never holds a prompt or an answer."""

import logging
import sys
from typing import cast

import structlog
from structlog.typing import FilteringBoundLogger


def make_logger(level: int = logging.INFO) -> FilteringBoundLogger:
    """A logger of its own, so that embedded mode leaves the program's logging set-up alone."""
    logger = structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,  # Unlike the console's own format, it omits local variables.
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
            if sys.stderr.isatty()
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
    return cast(FilteringBoundLogger, logger.bind())
