"""The worker service, and embedded mode. Importing this loads no model library."""

from genq_worker.embedded import embedded

__all__ = ["embedded"]
