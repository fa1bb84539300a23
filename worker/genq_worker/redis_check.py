"""Refuses a Redis on which jobs would not be safe."""

import re

from genq_protocol import RedisUnavailable


def check_redis(label: str, memory: bytes, cluster: bytes) -> bool:
    """Judge what server.lua returned. Raises `RedisUnavailable` with the fix, or is False if Redis would not say."""
    if b"cluster_enabled:1" in cluster:
        raise RedisUnavailable(
            f"Redis at {label} is a Redis Cluster, where a job cannot be moved in one atomic step. "
            "Use a single server, with cluster-enabled no."
        )
    policy = re.search(r"maxmemory_policy:(\S+)", memory.decode())
    if policy and policy[1] != "noeviction":
        raise RedisUnavailable(
            f"Redis at {label} has the maxmemory-policy {policy[1]}, so it may drop jobs or their results. "
            "Run CONFIG SET maxmemory-policy noeviction, and put the same in its configuration."
        )
    return bool(policy)
