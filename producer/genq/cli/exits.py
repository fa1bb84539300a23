"""The exit statuses. docs/cli.md has them as a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from genq_protocol import GenqError, JobConflict, JobNotFound, RedisUnavailable


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    NOT_FOUND = 3
    CANCELLED = 4
    TIMED_OUT = 5
    STILL_GOING = 6
    REDIS_UNAVAILABLE = 7
    CONFLICT = 8
    INTERRUPTED = 130  # These two are what a shell reports for SIGINT and SIGPIPE.
    PIPE_CLOSED = 141


class Stop(GenqError):
    """Ends the command with one line and a status."""

    def __init__(self, status: Exit, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES = {
    JobNotFound: Exit.NOT_FOUND,
    TimeoutError: Exit.STILL_GOING,
    RedisUnavailable: Exit.REDIS_UNAVAILABLE,
    JobConflict: Exit.CONFLICT,
}


@contextmanager
def distinct_statuses() -> Iterator[None]:
    """For commands that scripts call. A service fails with 1 whatever the cause, which its supervisor relies on."""
    try:
        yield
    except tuple(_STATUSES) as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        raise Stop(status, str(error)) from None
