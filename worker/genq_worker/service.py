"""The worker: five loops around one engine, and the order in which they stop."""

import asyncio
import json
from contextlib import suppress

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend
from genq_protocol.store import Endpoint
from genq_protocol.store.retries import retry_until
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.active import ActiveJobs, Wakeups
from genq_worker.jobs.preparing import Preparer
from genq_worker.jobs.quarantine import Quarantine
from genq_worker.observe.health import Health
from genq_worker.observe.meter import Meter
from genq_worker.redis.checks import UnsuitableRedis, check_redis, is_replica
from genq_worker.redis.claimer import Claimer
from genq_worker.redis.heartbeat import Heartbeat
from genq_worker.redis.reporter import Reporter
from genq_worker.redis.session import RedisSession
from genq_worker.redis.transfers import Fetcher
from genq_worker.runtime.stepper import Stepper
from genq_worker.runtime.watchdog import Watchdog
from genq_worker.settings import WorkerSettings

HAND_BACK_TIMEOUT = 3.0  # Added to the default grace, it stays within the 30 s that orchestrators usually allow.


class Worker:
    def __init__(
        self, engine: Backend, endpoint: Endpoint, settings: WorkerSettings, log: FilteringBoundLogger
    ) -> None:
        self.ready = asyncio.Event()
        self.engine = engine
        self.settings = settings
        self._log = log.bind(worker=settings.name)
        self._session = session = RedisSession(endpoint, settings, engine.info, self._log)
        self._store = session.store
        self._wakeups = wakeups = Wakeups(claimer=Wakeup(), reporter=Wakeup())
        self._watchdog = Watchdog(settings.step_timeout)
        self._stepper = Stepper(engine, self._watchdog)
        self.meter = Meter(engine)
        preparer = Preparer(engine, Fetcher(session), self._watchdog, self._log)
        quarantine = Quarantine(engine, self._stepper, wakeups.claimer, self._log)
        self.active_jobs = ActiveJobs(engine, self._stepper, preparer, quarantine, self.meter, wakeups, self._log)
        self._claimer = Claimer(settings, engine, self.active_jobs, session, wakeups.claimer)
        self._reporter = Reporter(settings, self.active_jobs, self._stepper, quarantine, session, wakeups.reporter)
        self._heartbeat = Heartbeat(settings, engine.info, self.active_jobs, self.meter, session, self._log)
        self.health = Health(self.ready, self._watchdog, session, self._heartbeat, settings.lease)
        self._stop_requested = asyncio.Event()
        self._out_of_grace = asyncio.Event()

    def request_stop(self) -> None:
        """The first call lets running jobs finish for a while. A second hands them back at once."""
        if self._stop_requested.is_set():
            self._out_of_grace.set()
        self._stop_requested.set()

    async def run(self) -> None:
        """Serve until asked to stop. If a loop fails it raises, and the jobs' leases lapse."""
        channels, name, subscriptions = self._store.channels, self.settings.name, self._store.subscriptions
        queues = [channels["queued"] + queue for queue in self.settings.queues]
        self.health.loop = asyncio.get_running_loop()
        try:
            if not await self._register():
                return
            with (
                subscriptions.listen(queues, lambda *_: self._claimer.note_queued()),
                subscriptions.listen([channels["cancels"] + name], lambda *_: self._wakeups.reporter.notify()),
                subscriptions.listen([channels["commands"] + name], self._handle_command),
            ):
                await self._serve()
        finally:
            self.health.loop = None
            self.active_jobs.close()
            await self._session.close()
        self._log.info("worker_stopped")

    async def _register(self) -> bool:
        """Waits for Redis, which may have gone away while the model loaded. Returns False if told to stop first."""

        async def register() -> bool:
            info = await self._session.call_promptly("server")
            # In a failover the heartbeat is refused, which moves the connection on to the new primary.
            is_failing_over = self.settings.saw_primary and is_replica(info)
            if not is_failing_over:
                check_redis(self._store.label, info)
            await self._heartbeat.send()
            return True

        registered = await retry_until(
            register, stop=self._stop_requested.is_set, unless=lambda error: isinstance(error, UnsuitableRedis)
        )
        return bool(registered)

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
            self._log.info("worker_draining", jobs=len(self.active_jobs), grace=self.settings.grace)
            self._heartbeat.announce_draining()
            self._claimer.stop()
            await claiming
            self._reporter.stop_when_empty()
            impatient = tasks.create_task(self._out_of_grace.wait(), name="grace")
            await asyncio.wait([reporting, impatient], timeout=self.settings.grace, return_when="FIRST_COMPLETED")
            self._stepper.stop()
            self.active_jobs.hand_back()
            await asyncio.wait([reporting], timeout=HAND_BACK_TIMEOUT)
            if held := [assignment.id for assignment in self.active_jobs]:
                self._log.warning(
                    "jobs_not_handed_back", job_ids=held, reason="They come back when their leases lapse."
                )
            impatient.cancel()
            reporting.cancel()
            self._heartbeat.stop()
            await stepping
            self._watchdog.stop()
        if device_error := self._stepper.device_error:
            raise device_error

    async def _step(self) -> None:
        """If the device fails, the worker stops with no grace, so its jobs are handed back before it exits."""
        await self._stepper.run(collect=self.active_jobs.collect, report=self._wakeups.reporter.notify)
        if self._stepper.device_error:
            self._stop_requested.set()
            self._out_of_grace.set()

    def _handle_command(self, _channel: str, message: bytes | None) -> None:
        """Commands from RQ's own tools."""
        with suppress(ValueError, TypeError, KeyError):
            command = json.loads(message or b"")
            if command["command"] == "shutdown":
                self.request_stop()
            elif command["command"] in ("stop-job", "stop-execution"):
                assignment = self.active_jobs.get(command["job_id"])
                if assignment:
                    self.active_jobs.stop(assignment, "cancelled")
