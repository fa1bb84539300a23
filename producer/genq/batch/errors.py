"""What can go wrong with a batch, and with one row of it."""

from genq_protocol import GenqError

# These say nothing about the row itself, so the next run tries it again. A lost worker may well be the row's doing.
PASSING_CODES = frozenset(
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
# The row has a result too, but its constrained answer or forced call was cut off.
INCOMPLETE = "incomplete"


class Unusable(GenqError):
    """The command's files or options cannot be used. Nothing was changed."""
