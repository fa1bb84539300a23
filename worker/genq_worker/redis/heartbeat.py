"""Keeps the worker on RQ's books, renews its leases, and puts back the jobs of workers that have gone silent."""

import math
import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend
from genq_protocol import WorkerInfo
from genq_protocol.store import records
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.active import ActiveJobs
from genq_worker.observe.rate import Rate
from genq_worker.redis.session import RedisSession
from genq_worker.settings import WorkerSettings


def describe_worker(settings: WorkerSettings, engine: Backend, session: RedisSession) -> dict[str, Any]:
    """What a script needs in order to compare this worker with the rest of the fleet."""
    return {
        "worker": settings.name,
        "fingerprint": engine.info.fingerprint,
        "size": engine.info.size._asdict(),
        "recovering": session.since_outage < settings.lease,
    }


class Heartbeat:
    def __init__(
        self, settings: WorkerSettings, active_jobs: ActiveJobs, session: RedisSession, log: FilteringBoundLogger
    ) -> None:
        self.is_draining = False
        self.redis_is_full = False
        self._settings = settings
        self._active_jobs = active_jobs
        self._session = session
        self._log = log
        self._rq_fields = records.worker_fields(settings.name, settings.queues)
        self._token_rate = Rate()
        self._clock_offset = math.inf  # Redis's time less ours, at the most.
        self._changed = Wakeup()
        self._stopping = False

    def announce_draining(self) -> None:
        self.is_draining = True
        self._changed.notify()

    def stop(self) -> None:
        self._stopping = True
        self._changed.notify()

    async def run(self) -> None:
        registered = True
        while registered:
            await self._changed.wait(self._settings.renewal_interval)
            registered = not self._stopping
            if not await self._beat():
                self._changed.notify()  # The leases are running out, so the next try does not wait.

    async def _beat(self) -> bool:
        """Returns whether Redis answered."""
        began = time.monotonic()
        if not (reply := await self._session.attempt_promptly("heartbeat", **self.heartbeat())):
            return False
        now, is_full = reply
        self._watch_clock(now / 1000, began)
        if is_full and not self.redis_is_full:
            self._log.warning("redis_full", reason="Jobs wait until it has memory. Raise maxmemory, or delete jobs.")
        self.redis_is_full = bool(is_full)
        # After an outage every lease has lapsed, and their owners need a moment to renew them.
        return self._session.uptime <= self._settings.lease or await self._reap(now)

    def _watch_clock(self, redis_time: float, asked_at: float) -> None:
        """When Redis's clock jumps forward, every lease lapses at once, just as in an outage."""
        least_offset = redis_time - time.monotonic()
        if least_offset > self._clock_offset + self._settings.renewal_interval:
            self._session.note_disruption()
        self._clock_offset = redis_time - asked_at

    def heartbeat(self) -> dict[str, Any]:
        """The whole record each time, so that it returns if Redis loses it."""
        settings, engine, endings = self._settings, self._active_jobs.engine, self._active_jobs.endings
        meter = self._active_jobs.meter
        info = WorkerInfo(
            name=settings.name,
            model=settings.model,
            revision=engine.info.revision,
            device=engine.info.device,
            dtype=engine.info.dtype,
            max_jobs=engine.info.max_jobs,
            max_context=min(engine.info.size),
            running=len(self._active_jobs.assignments),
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
            "genq_context": engine.info.size.context,
            "genq_cache": engine.info.size.cache,
            "genq_lease": settings.lease_ms,
            "genq_fingerprint": engine.info.fingerprint,
        }
        return {
            "worker": settings.name,
            "queues": settings.queues,
            "fields": {name: str(value) for name, value in fields.items()},
            "holding": [held.execution_id for held in self._active_jobs.assignments.values()],
            "claims_made": self._active_jobs.claims_made,
            "lifetime": 0 if self._stopping else settings.lease_ms,
        }

    async def _reap(self, before: int) -> bool:
        """`before` is a time at which Redis was well. It may stall between then and this call."""
        reaped = await self._session.attempt_promptly(
            "reap",
            before=before,
            queues=self._settings.queues,
            lease=self._settings.lease_ms,
            crash=self._settings.crash_terms,
        )
        for job_id in reaped or ():
            self._active_jobs.meter.recoveries += 1
            self._log.warning("lease_expired", job_id=job_id.decode())
        return reaped is not None
