"""What a worker remembers of one queue between claims, so that jobs which it cannot take hold up no others."""

import time
from typing import Any

from genq_engine.interface import Backend
from genq_protocol import Priority

# While jobs are finishing quickly, the next in line soon fits, so a short wait keeps the order of the queue.
_BLOCKED_SECONDS_BEFORE_PASSING = 0.5
# A job that was passed over may be claimable later, so the search restarts. A longer search restarts less often.
_ENTRIES_RECHECKED_PER_SECOND = 1000


class QueueSearch:
    """The first job that is too large for the worker's free room is *blocked*, and smaller jobs may pass it.

    The blocked job cannot starve, because the engine keeps its place. It is claimed once the jobs that were running
    before it leave enough room, and then the jobs that passed it are preempted.
    """

    def __init__(self, engine: Backend, priority: Priority) -> None:
        self._engine = engine
        self._priority = priority
        self._blocked_id = b""
        self._blocked_arrival = 0
        self._blocked_since: float | None = None
        self._bookmarks: dict[str, dict[str, Any]] = {}  # The last entry passed over in each of claim.lua's stretches.
        self._search_began = 0.0

    def offer(self, promised_tokens: int) -> dict[str, Any]:
        """The search's part of an offer to claim.lua. `promised_tokens` are kept for jobs not yet in the engine."""
        now = time.monotonic()
        offer: dict[str, Any] = {}
        if self._blocked_since is not None:
            room = self._engine.room(self._priority, self._blocked_arrival).cache_tokens - promised_tokens
            offer["blocked"] = {"id": self._blocked_id.decode(), "cache_tokens": room}
            offer["may_pass"] = now - self._blocked_since >= _BLOCKED_SECONDS_BEFORE_PASSING
        furthest = max((bookmark["position"] for bookmark in self._bookmarks.values()), default=0)
        if not furthest or now - self._search_began >= 1 + furthest / _ENTRIES_RECHECKED_PER_SECOND:
            self._bookmarks, self._search_began = {}, now
        offer["bookmarks"] = self._bookmarks
        return offer

    def place_kept_for(self, job_id: bytes) -> int | None:
        return self._blocked_arrival if job_id == self._blocked_id else None

    def note_reply(self, blocked_id: bytes, bookmarks: list[list[Any]], claimed_ids: list[bytes]) -> None:
        for stretch, position, job_id in bookmarks:
            self._bookmarks[stretch.decode()] = {"position": position, "id": job_id.decode()}
        if self._blocked_id in claimed_ids or not (blocked_id or claimed_ids):
            self._blocked_id, self._blocked_since = b"", None
        if blocked_id and blocked_id != self._blocked_id:
            self._blocked_id = blocked_id
            self._blocked_arrival = self._engine.keep_place()
            self._blocked_since = self._blocked_since or time.monotonic()
