"""What an error from redis-py means for the caller."""

from redis import AuthenticationError, OutOfMemoryError, ReadOnlyError, ResponseError
from redis.exceptions import MasterDownError

from genq_protocol.errors import RedisRefused, RedisUnavailable

# These errors clear by themselves. They come during a slow script or a failover, and until a new primary has replicas.
_TRANSIENT = ("BUSY ", "UNBLOCKED ", "NOREPLICAS ")


def is_from_replica(error: Exception) -> bool:
    """Whether a replica refused the call, which then changed nothing. Redis 6 wraps a script's error in its own."""
    return isinstance(error, ReadOnlyError | MasterDownError) or "read only replica" in str(error)


def explain(error: Exception, label: str, ever_reached: bool) -> RedisUnavailable:
    """`RedisRefused` if asking again would not help. Anything else is an outage, which callers may retry."""
    # A server that does not know a command quotes its arguments, and those of AUTH are the password.
    reason = str(error).partition(", with args beginning with")[0]
    if isinstance(error, OutOfMemoryError) or "OOM command not allowed" in reason:
        return RedisRefused(f"Redis at {label} is out of memory. Raise its maxmemory, or delete some jobs.")
    if is_from_replica(error):
        if ever_reached:
            return RedisUnavailable(
                f"Redis at {label} has become a read-only replica. Use its primary, unless a failover is under way."
            )
        return RedisRefused(f"Redis at {label} is a read-only replica. Use its primary.")
    if isinstance(error, AuthenticationError):
        reason += " The URL takes them as redis://user:password@host."
    is_transient = any(code in reason for code in _TRANSIENT)
    if isinstance(error, ResponseError | AuthenticationError) and not is_transient:
        return RedisRefused(f"Redis at {label} refused the call: {reason}")
    return RedisUnavailable(f"Redis at {label} is unavailable: {reason}")
