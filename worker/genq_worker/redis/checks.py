"""Refuses a Redis on which jobs would not be safe."""

import re

from genq_protocol import RedisUnavailable


class UnsuitableRedis(RedisUnavailable):
    """Redis is set up in a way that could lose jobs. Unlike an outage, this is not waited out."""


def check_redis(label: str, info: bytes) -> str | None:
    """`info` is the reply of server.lua. Raises `UnsuitableRedis`, or returns a warning if there is a lesser risk."""
    fields = _fields(info)
    if fields.get("cluster_enabled") == "1":
        raise UnsuitableRedis(
            f"Redis at {label} is a Redis Cluster, where a job cannot be moved in one atomic step. "
            "Use a single server, with cluster-enabled no."
        )
    if is_replica(info):
        raise UnsuitableRedis(f"Redis at {label} is a replica. Use its primary.")
    if (policy := fields.get("maxmemory_policy")) not in (None, "noeviction"):
        raise UnsuitableRedis(
            f"Redis at {label} has the maxmemory-policy {policy}, so it may drop jobs or their results. "
            "Run CONFIG SET maxmemory-policy noeviction, and put the same in its configuration."
        )
    if not policy:
        return "It does not answer INFO. Give the user +info, or make sure that its maxmemory-policy is noeviction."
    return "It has appendonly off, so a restart of Redis loses jobs." if fields.get("aof_enabled") == "0" else None


def is_replica(info: bytes) -> bool:
    return _fields(info).get("role") == "slave"


def _fields(info: bytes) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):(\S+)", info.decode(errors="replace"), re.MULTILINE))
