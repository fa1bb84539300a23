"""What an error from redis-py means for the caller."""

from redis import AuthenticationError, OutOfMemoryError, ReadOnlyError, ResponseError
from redis.exceptions import MasterDownError

from genq_protocol.errors import RedisRefused, RedisUnavailable

# Replies that stop by themselves: during a slow script, during a change of role, and until a new primary has replicas.
_PASSING = ("BUSY ", "UNBLOCKED ", "NOREPLICAS ")


def is_from_replica(error: Exception) -> bool:
    """Such a call changed nothing. Redis 6 wraps the error of a script in one of its own."""
    return isinstance(error, ReadOnlyError | MasterDownError) or "read only replica" in str(error)


def explain(error: Exception, label: str, ever_reached: bool) -> RedisUnavailable:
    """`RedisRefused` if asking again would not help. Anything else is an outage, which callers may sit out."""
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
    is_passing = any(code in reason for code in _PASSING)
    if isinstance(error, ResponseError | AuthenticationError) and not is_passing:
        return RedisRefused(f"Redis at {label} refused the call: {reason}")
    return RedisUnavailable(f"Redis at {label} is unavailable: {reason}")
