"""Pulls as much from the queues as the engine has room to start, and no more."""

import time
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from genq_engine.interface import Backend
from genq_protocol import PRIORITIES, Priority
from genq_protocol.priorities import LowPriorityShare
from genq_protocol.store import layout
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.active import ActiveJobs
from genq_worker.jobs.assignment import Assignment, Claim
from genq_worker.redis.queue_search import QueueSearch
from genq_worker.redis.session import RedisSession, attempt
from genq_worker.settings import WorkerSettings

_POLL_INTERVAL = 0.25
_ASK_AGAIN_INTERVAL = 0.015
_MOST_IN_ONE_CLAIM = 64  # A claim's jobs start together, so the first waits until the last has been prepared.


class Claimer:
    def __init__(
        self, settings: WorkerSettings, engine: Backend, active_jobs: ActiveJobs, session: RedisSession, wakeup: Wakeup
    ) -> None:
        self._settings = settings
        self._active_jobs = active_jobs
        self._session = session
        self._wakeup = wakeup
        self._slots = engine.info.max_jobs
        self._stopping = False
        self._empty_until = 0.0  # Until then the queues count as empty, unless a job is announced.
        self._searches = {priority: QueueSearch(engine, priority) for priority in PRIORITIES}
        self._low_priority_share = LowPriorityShare()
        self._lower_priorities = cycle(reversed(PRIORITIES[1:]))
        self._next_lower = next(self._lower_priorities)

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.notify()

    def note_queued(self) -> None:
        self._empty_until = 0.0
        self._wakeup.notify()

    async def run(self) -> None:
        share = self._low_priority_share
        while not self._stopping:
            if (until_poll := self._empty_until - time.monotonic()) > 0:  # More room is no reason to ask again.
                await self._wakeup.wait(until_poll)
                continue
            # Now and then a less urgent job is claimed first. The scheduler then gives it a share of the steps.
            if share.is_due and self._active_jobs.room(self._next_lower).is_open:
                await self._claim([self._next_lower], most=1)
                self._next_lower = next(self._lower_priorities)
                share.note_served()
            claimed, ask_again = await self._claim(PRIORITIES, most=_MOST_IN_ONE_CLAIM)
            if not claimed:
                await self._wakeup.wait(_ASK_AGAIN_INTERVAL if ask_again else _POLL_INTERVAL)

    async def _claim(self, priorities: Sequence[Priority], most: int) -> tuple[int, bool]:
        """Returns how many jobs were claimed, and whether it is worth asking again in a moment."""
        settings = self._settings
        offers = self._offers(priorities, most)
        if not offers:
            return 0, False
        execution = f"{settings.name}-{self._active_jobs.claims_made + 1}"
        call = self._session.call(
            "claim",
            offers=offers,
            most_overtaking=max(1, self._low_priority_share.starts_until_due),
            execution=execution,
            lease=settings.lease_ms,
            slots=self._slots,
            suspect_at=settings.suspect_at,
            can_quarantine=not self._active_jobs.preparing,
            **self._session.describe_worker(),
        )
        self._empty_until = time.monotonic() + _POLL_INTERVAL  # Set first, so that `note_queued` can undo it meanwhile.
        reply = await attempt(call)
        self._active_jobs.claims_made += 1
        ask_again, entries, searches, empty_queues = reply or (False, [], [], 0)
        if empty_queues < len(PRIORITIES):
            self._empty_until = 0.0
            self._low_priority_share.note_urgent_starts(len(entries))
        claims = [Claim(*entry) for entry in entries]
        assignments = [Assignment(claim, execution, settings, self._place_kept_for(claim)) for claim in claims]
        for priority, (blocked_id, bookmarks) in zip(priorities, searches, strict=False):
            self._searches[priority].note_reply(blocked_id, bookmarks, [claim.id for claim in claims])
        if assignments:
            await self._active_jobs.admit(assignments)
        return len(claims), bool(ask_again)

    def _offers(self, priorities: Sequence[Priority], most: int) -> list[dict[str, Any]]:
        """Each priority's queue and the room for its jobs, down to the first priority that has no room."""
        offers = []
        for priority in priorities:
            room = self._active_jobs.room(priority)
            if not room.is_open:
                break
            offer = room._asdict() | self._searches[priority].offer(self._active_jobs.promised_tokens(priority))
            offer["queue"] = layout.queue_name(self._settings.model, priority)
            offer["jobs"] = min(room.jobs, most)
            offer["with_images"] = self._active_jobs.room_for_images(priority)
            offers.append(offer)
        return offers

    def _place_kept_for(self, claim: Claim) -> int | None:
        _model, priority = layout.parse_queue_name(claim.queue.decode())
        return self._searches[priority].place_kept_for(claim.id)
