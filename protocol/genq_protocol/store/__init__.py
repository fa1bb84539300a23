"""How jobs are kept in Redis: the keys, the records, and the Lua that makes each transition atomic."""

from genq_protocol.store.endpoint import DEFAULT_REDIS_URL, Endpoint
from genq_protocol.store.store import Store

__all__ = ["DEFAULT_REDIS_URL", "Endpoint", "Store"]
