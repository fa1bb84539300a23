"""Follows running jobs. Pub/sub is the fast path, and the log is the truth."""

from genq.following.cursor import StoredLog
from genq.following.readers import as_ended, fetch_result, read_so_far, stream_events

__all__ = ["StoredLog", "as_ended", "fetch_result", "read_so_far", "stream_events"]
