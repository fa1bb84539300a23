"""Pulls as much from the queues as the engine has room to start, and no more."""

from collections.abc import Sequence
from itertools import cycle

from genq_protocol import PRIORITIES, Priority
from genq_protocol.request import LOW_PRIORITY_TURN
from genq_protocol.store import layout
from genq_worker.assignment import Assignment, Claim
from genq_worker.link import Link
from genq_worker.roster import Roster
from genq_worker.settings import WorkerSettings

_POLL_INTERVAL = 0.25
_COURTESY_INTERVAL = 0.015


class Claimer:
    def __init__(self, settings: WorkerSettings, roster: Roster, link: Link) -> None:
        self._settings = settings
        self._roster = roster
        self._link = link
        self._stopping = False
        self._until_turn = LOW_PRIORITY_TURN - 1
        self._turns = cycle(reversed(PRIORITIES[1:]))
        self._turn = next(self._turns)

    def stop(self) -> None:
        self._stopping = True
        self._roster.has_room.ring()

    async def run(self) -> None:
        while not self._stopping:
            # This gets less urgent jobs off their queues. The scheduler sees that they then advance.
            if self._until_turn <= 0 and self._roster.room(self._turn).is_open:
                await self._claim([self._turn], most=1)
                self._turn, self._until_turn = next(self._turns), LOW_PRIORITY_TURN - 1
            claimed, left_for_others = await self._claim(PRIORITIES, most=max(1, self._until_turn))
            self._until_turn -= claimed
            if not claimed:
                await self._roster.has_room.wait(_COURTESY_INTERVAL if left_for_others else _POLL_INTERVAL)

    async def _claim(self, priorities: Sequence[Priority], most: int) -> tuple[int, bool]:
        settings, engine = self._settings, self._roster.engine
        offers = []
        for priority in priorities:
            room = self._roster.room(priority)
            if not room.is_open:
                break
            queue, with_images = layout.queue_name(settings.model, priority), self._roster.room_for_images(priority)
            offers.append(room._asdict() | {"queue": queue, "jobs": min(room.jobs, most), "with_images": with_images})
        if not offers:
            return 0, False
        execution = f"{settings.name}-{self._roster.claims_made + 1}"
        reply = await self._link.attempt(
            "claim",
            offers=offers,
            worker=settings.name,
            execution=execution,
            lease=settings.lease_ms,
            fingerprint=engine.checkpoint.fingerprint,
            slots=engine.scheduler.max_jobs,
            longest=engine.longest_job,
            suspect_at=settings.suspect_at,
            can_try=not self._roster.preparing,
            recovering=self._link.since_outage < settings.lease,
        )
        self._roster.claims_made += 1
        left_for_others, claims = reply or (False, [])
        if claims:
            await self._roster.admit([Assignment(Claim(*claim), execution, settings.name) for claim in claims])
        return len(claims), bool(left_for_others)
