"""The worker: five loops around one engine, and the order in which they stop."""

import asyncio
import json
from contextlib import suppress

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend
from genq_protocol.store import Endpoint
from genq_worker.jobs.active import ActiveJobs
from genq_worker.observe.health import Health
from genq_worker.redis.checks import check_redis, is_replica
from genq_worker.redis.claimer import Claimer
from genq_worker.redis.fetching import Fetcher
from genq_worker.redis.heartbeat import Heartbeat
from genq_worker.redis.reporter import Reporter
from genq_worker.redis.session import RedisSession
from genq_worker.runtime.watchdog import Watchdog
from genq_worker.settings import WorkerSettings

_HAND_BACK_PATIENCE = 3.0  # With the default grace, within the 30 s that orchestrators usually allow.


class Worker:
    def __init__(
        self, engine: Backend, endpoint: Endpoint, settings: WorkerSettings, log: FilteringBoundLogger
    ) -> None:
        self.ready = asyncio.Event()
        self.settings = settings
        self._log = log.bind(worker=settings.name)
        self._session = session = RedisSession(endpoint, self._log, settings.renewal_interval)
        self._store = session.store
        self._watchdog = Watchdog(settings.step_timeout)
        self._active_jobs = ActiveJobs(engine, Fetcher(session), self._watchdog, self._log)
        self._claimer = Claimer(settings, self._active_jobs, session)
        self._reporter = Reporter(settings, self._active_jobs, session)
        self._heartbeat = Heartbeat(settings, self._active_jobs, session, self._log)
        self.health = Health(self.ready, self._watchdog, session, self._heartbeat, settings.lease)
        self._stop_requested = asyncio.Event()
        self._out_of_grace = asyncio.Event()

    @property
    def active_jobs(self) -> ActiveJobs:
        return self._active_jobs

    def request_stop(self) -> None:
        """The first call lets running jobs finish for a while. A second hands them back at once."""
        (self._out_of_grace if self._stop_requested.is_set() else self._stop_requested).set()

    async def run(self) -> None:
        """Serve until asked to stop. If a loop fails it raises, and the jobs' leases lapse."""
        channels, name, subscriptions = self._store.channels, self.settings.name, self._store.subscriptions
        queues = [channels["queued"] + queue for queue in self.settings.queues]
        self.health.loop = asyncio.get_running_loop()
        try:
            if not await self._register():
                return
            with (
                subscriptions.listen(queues, lambda *_: self._active_jobs.has_room.notify()),
                subscriptions.listen([channels["cancels"] + name], lambda *_: self._active_jobs.has_news.notify()),
                subscriptions.listen([channels["commands"] + name], self._obey),
            ):
                await self._serve()
        finally:
            self.health.loop = None
            self._active_jobs.close()
            await self._session.close()
        self._log.info("worker_stopped")

    async def _register(self) -> bool:
        """Redis may be away by the time that the model has loaded, and is waited for. False if told to stop first."""
        while not self._stop_requested.is_set():
            if (info := await self._session.attempt_promptly("server")) is not None:
                # In a failover the heartbeat is refused, which moves the connection on to the new primary.
                is_failing_over = self.settings.saw_primary and is_replica(info)
                if not is_failing_over:
                    check_redis(self._store.label, info)
                if await self._session.attempt_promptly("heartbeat", **self._heartbeat.heartbeat()):
                    return True
        return False

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(self._step(), name="step")
            tasks.create_task(self._watchdog.run(), name="watch")
            tasks.create_task(self._heartbeat.run(), name="heartbeat")
            claiming = tasks.create_task(self._claimer.run(), name="claim")
            reporting = tasks.create_task(self._reporter.run(), name="report")
            self._log.info("worker_ready", model=self.settings.model, redis=self._store.label)
            self.ready.set()

            await self._stop_requested.wait()
            self._log.info("worker_draining", jobs=len(self._active_jobs.assignments), grace=self.settings.grace)
            self._heartbeat.announce_draining()
            self._claimer.stop()
            await claiming
            self._reporter.stop_when_empty()
            impatient = tasks.create_task(self._out_of_grace.wait(), name="grace")
            await asyncio.wait([reporting, impatient], timeout=self.settings.grace, return_when="FIRST_COMPLETED")
            self._active_jobs.stepper.stop()
            self._active_jobs.hand_back()
            await asyncio.wait([reporting], timeout=_HAND_BACK_PATIENCE)
            if held := list(self._active_jobs.assignments):
                self._log.warning(
                    "jobs_not_handed_back", job_ids=held, reason="They come back when their leases lapse."
                )
            impatient.cancel()
            reporting.cancel()
            self._heartbeat.stop()
            await stepping
            self._watchdog.stop()
        if device_error := self._active_jobs.stepper.device_error:
            raise device_error

    async def _step(self) -> None:
        """If the device fails, the worker stops with no grace, so its jobs are handed back before it exits."""
        await self._active_jobs.stepper.run()
        if self._active_jobs.stepper.device_error:
            self._stop_requested.set()
            self._out_of_grace.set()

    def _obey(self, _channel: str, message: bytes | None) -> None:
        """Commands from RQ's own tools."""
        with suppress(ValueError, TypeError, KeyError):
            command = json.loads(message or b"")
            if command["command"] == "shutdown":
                self.request_stop()
            elif command["command"] in ("stop-job", "stop-execution"):
                self._active_jobs.stop(self._active_jobs.assignments[command["job_id"]], "cancelled")
