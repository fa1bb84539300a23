"""Keeps the worker on RQ's books, and puts back the jobs of workers that have gone silent."""

import time
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_protocol import WorkerInfo
from genq_protocol.store import records
from genq_protocol.store.bell import Bell
from genq_worker.link import Link
from genq_worker.rate import Rate
from genq_worker.roster import Roster
from genq_worker.settings import WorkerSettings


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
            now, is_full = await self._link.attempt("heartbeat", **self.heartbeat()) or (None, self.redis_is_full)
            if is_full and not self.redis_is_full:
                self._log.warning(
                    "redis_full", reason="Jobs wait until it has memory. Raise maxmemory, or delete jobs."
                )
            self.redis_is_full = bool(is_full)
            # After an outage every lease has lapsed, and their owners need a moment to renew them.
            if now and self._link.uptime > self._settings.lease:
                await self._reap(now)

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

    async def _reap(self, before: int) -> None:
        """`before` is a time at which Redis was well. It may stall between then and this call."""
        reaped = await self._link.attempt(
            "reap",
            before=before,
            queues=self._settings.queues,
            lease=self._settings.lease_ms,
            crash=self._settings.crash_terms,
        )
        for job_id in reaped or ():
            self._roster.meter.recoveries += 1
            self._log.warning("lease_expired", job_id=job_id.decode())
