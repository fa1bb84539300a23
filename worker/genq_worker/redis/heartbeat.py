"""Keeps the worker registered with RQ, renews its leases, and puts back the jobs of workers that have gone silent."""

import math
import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import EngineInfo
from genq_protocol import WorkerInfo
from genq_protocol.store import records
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.active import ActiveJobs
from genq_worker.jobs.quarantine import crash_terms
from genq_worker.observe.meter import Meter, Rate
from genq_worker.redis.session import RedisSession, attempt
from genq_worker.settings import WorkerSettings


class Heartbeat:
    def __init__(
        self,
        settings: WorkerSettings,
        engine_info: EngineInfo,
        active_jobs: ActiveJobs,
        meter: Meter,
        session: RedisSession,
        log: FilteringBoundLogger,
    ) -> None:
        self.is_draining = False
        self.redis_is_full = False
        self._settings = settings
        self._active_jobs = active_jobs
        self._engine_info = engine_info
        self._meter = meter
        self._session = session
        self._log = log
        self._rq_fields = records.worker_fields(settings.name, settings.queues)
        self._token_rate = Rate()
        self._clock_offset = math.inf  # An upper bound on how far Redis's clock is ahead of the monotonic one.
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

    async def send(self) -> list[int]:
        """Send one heartbeat. Returns the reply of heartbeat.lua."""
        reply: list[int] = await self._session.call_promptly("heartbeat", **self._arguments())
        return reply

    async def _beat(self) -> bool:
        """Returns whether Redis answered."""
        began = time.monotonic()
        if not (reply := await attempt(self.send())):
            return False
        now, is_full = reply
        self._watch_clock(now / 1000, began)
        if is_full and not self.redis_is_full:
            self._log.warning("redis_full", reason="Jobs wait until it has memory. Raise maxmemory, or delete jobs.")
        self.redis_is_full = bool(is_full)
        # After an outage every lease has lapsed, and their owners need a moment to renew them.
        if self._session.uptime <= self._settings.lease:
            return True
        return await self._reap(now)

    def _watch_clock(self, redis_time: float, asked_at: float) -> None:
        """When Redis's clock jumps forward, every lease lapses at once, just as in an outage."""
        least_offset = redis_time - time.monotonic()
        if least_offset > self._clock_offset + self._settings.renewal_interval:
            self._session.note_disruption()
        self._clock_offset = redis_time - asked_at

    def _arguments(self) -> dict[str, Any]:
        """Each heartbeat carries the worker's whole record, which restores it if Redis has lost it."""
        settings, engine, meter = self._settings, self._engine_info, self._meter
        info = WorkerInfo(
            name=settings.name,
            model=settings.model,
            revision=engine.revision,
            device=engine.device,
            dtype=engine.dtype,
            max_jobs=engine.max_jobs,
            max_context=min(engine.size),
            running=len(self._active_jobs),
            draining=self.is_draining,
            tokens_per_second=round(self._token_rate.update(time.monotonic(), meter.output_tokens), 1),
            cache_use=meter.cache_use,
        )
        fields = self._rq_fields | {
            "state": "busy" if info.running else "idle",
            "successful_job_count": meter.outcomes["stop"] + meter.outcomes["length"] + meter.outcomes["tool_calls"],
            "failed_job_count": meter.outcomes["failed"],
            "genq_info": info.model_dump_json(),
            "genq_slots": 0 if self.is_draining else info.max_jobs,
            "genq_context": engine.size.context,
            "genq_cache": engine.size.cache,
            "genq_lease": settings.lease_ms,
            "genq_fingerprint": engine.fingerprint,
        }
        return {
            "worker": settings.name,
            "queues": settings.queues,
            "fields": {name: str(value) for name, value in fields.items()},
            "holding": [held.execution_id for held in self._active_jobs],
            "claims_made": self._active_jobs.claims_made,
            "lifetime": 0 if self._stopping else settings.lease_ms,
        }

    async def _reap(self, before: int) -> bool:
        """`before` is a time at which Redis was well. It may stall between then and this call."""
        call = self._session.call_promptly(
            "reap",
            before=before,
            queues=self._settings.queues,
            lease=self._settings.lease_ms,
            crash=crash_terms(self._settings),
        )
        reaped = await attempt(call)
        for job_id in reaped or ():
            self._meter.recoveries += 1
            self._log.warning("lease_expired", job_id=job_id.decode())
        return reaped is not None
