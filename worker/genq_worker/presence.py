"""Keeps the worker on RQ's books, renews its leases, and puts back the jobs of workers that have gone silent."""

import math
import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_engine import Engine
from genq_protocol import WorkerInfo
from genq_protocol.store import records
from genq_protocol.store.bell import Bell
from genq_worker.link import Link
from genq_worker.rate import Rate
from genq_worker.roster import Roster
from genq_worker.settings import WorkerSettings


def describe_worker(settings: WorkerSettings, engine: Engine, link: Link) -> dict[str, Any]:
    """What a script needs in order to compare this worker with the rest of the fleet."""
    return {
        "worker": settings.name,
        "fingerprint": engine.checkpoint.fingerprint,
        "size": engine.size._asdict(),
        "recovering": link.since_outage < settings.lease,
    }


class Presence:
    def __init__(self, settings: WorkerSettings, roster: Roster, link: Link, log: FilteringBoundLogger) -> None:
        self.is_draining = False
        self.redis_is_full = False
        self._settings = settings
        self._roster = roster
        self._link = link
        self._log = log
        self._rq_fields = records.worker_fields(settings.name, settings.queues)
        self._token_rate = Rate()
        self._clock_offset = math.inf  # Redis's time less ours, at the most.
        self._changed = Bell()
        self._stopping = False

    def announce_draining(self) -> None:
        self.is_draining = True
        self._changed.ring()

    def stop(self) -> None:
        self._stopping = True
        self._changed.ring()

    async def run(self) -> None:
        registered = True
        while registered:
            await self._changed.wait(self._settings.renewal_interval)
            registered = not self._stopping
            if not await self._beat():
                self._changed.ring()  # The leases are running out, so the next try does not wait.

    async def _beat(self) -> bool:
        """Returns whether Redis answered."""
        began = time.monotonic()
        if not (reply := await self._link.attempt_promptly("heartbeat", **self.heartbeat())):
            return False
        now, is_full = reply
        self._watch_clock(now / 1000, began)
        if is_full and not self.redis_is_full:
            self._log.warning("redis_full", reason="Jobs wait until it has memory. Raise maxmemory, or delete jobs.")
        self.redis_is_full = bool(is_full)
        # After an outage every lease has lapsed, and their owners need a moment to renew them.
        return self._link.uptime <= self._settings.lease or await self._reap(now)

    def _watch_clock(self, redis_time: float, asked_at: float) -> None:
        """When Redis's clock jumps forward, every lease lapses at once, just as in an outage."""
        least_offset = redis_time - time.monotonic()
        if least_offset > self._clock_offset + self._settings.renewal_interval:
            self._link.note_disruption()
        self._clock_offset = redis_time - asked_at

    def heartbeat(self) -> dict[str, Any]:
        """The whole record each time, so that it returns if Redis loses it."""
        settings, engine, endings = self._settings, self._roster.engine, self._roster.endings
        meter = self._roster.meter
        info = WorkerInfo(
            name=settings.name,
            model=settings.model,
            revision=engine.checkpoint.revision,
            device=str(engine.runner.kernels.device),
            dtype=str(engine.runner.kernels.dtype).removeprefix("torch."),
            max_jobs=engine.scheduler.max_jobs,
            max_context=engine.longest_job,
            running=len(self._roster.assignments),
            draining=self.is_draining,
            tokens_per_second=round(self._token_rate.update(time.monotonic(), meter.output_tokens), 1),
            cache_use=meter.cache_use,
        )
        fields = self._rq_fields | {
            "state": "busy" if info.running else "idle",
            "successful_job_count": endings["stop"] + endings["length"] + endings["tool_calls"],
            "failed_job_count": endings["failed"],
            "genq_info": info.model_dump_json(),
            "genq_slots": 0 if self.is_draining else info.max_jobs,
            "genq_context": engine.size.context,
            "genq_cache": engine.size.cache,
            "genq_lease": settings.lease_ms,
            "genq_fingerprint": engine.checkpoint.fingerprint,
        }
        return {
            "worker": settings.name,
            "queues": settings.queues,
            "fields": {name: str(value) for name, value in fields.items()},
            "holding": [f"{held.id}:{held.execution}" for held in self._roster.assignments.values()],
            "claims_made": self._roster.claims_made,
            "lifetime": 0 if self._stopping else settings.lease_ms,
        }

    async def _reap(self, before: int) -> bool:
        """`before` is a time at which Redis was well. It may stall between then and this call."""
        reaped = await self._link.attempt_promptly(
            "reap",
            before=before,
            queues=self._settings.queues,
            lease=self._settings.lease_ms,
            crash=self._settings.crash_terms,
        )
        for job_id in reaped or ():
            self._roster.meter.recoveries += 1
            self._log.warning("lease_expired", job_id=job_id.decode())
        return reaped is not None
