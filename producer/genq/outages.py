from genq_protocol.store.retries import RETRY_DELAY

__all__ = ["RETRY_DELAY"]
