"""What can go wrong with a batch, and with one row of it."""

from genq_protocol import GenqError

# These errors are not the row's fault, so the next run tries the row again.
# worker_lost is not among them, because the row may be what killed the worker.
TRANSIENT_CODES = frozenset(
    {
        "cancelled",
        "internal_error",
        "job_conflict",
        "job_not_found",
        "log_lost",
        "model_changed",
        "model_not_found",
        "queue_timeout",
    }
)
# The code for a row whose constrained answer or forced call was cut off. Such a row has a result as well as an error.
INCOMPLETE = "incomplete"


class Unusable(GenqError):
    """The command's files or options cannot be used. Nothing was changed."""
