"""How jobs are kept in Redis: the keys, the records, and the Lua that makes each transition atomic."""

from genq_protocol.store.connection import DEFAULT_REDIS_URL, Endpoint, Store

__all__ = ["DEFAULT_REDIS_URL", "Endpoint", "Store"]
