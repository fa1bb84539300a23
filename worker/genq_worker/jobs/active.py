"""The jobs that a worker holds, and the one place where they enter and leave its engine."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend, Prepared, Room
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.assignment import Assignment
from genq_worker.jobs.preparing import Preparer
from genq_worker.jobs.quarantine import Quarantine
from genq_worker.observe.meter import Meter
from genq_worker.redis.fetching import Fetcher
from genq_worker.runtime.stepper import Stepper
from genq_worker.runtime.watchdog import Watchdog

_MOST_ENCODING = 2  # Jobs with images, at one priority. Past this, the rest are left for other workers.


class ActiveJobs:
    """Used from the event loop only."""

    def __init__(self, engine: Backend, fetcher: Fetcher, watchdog: Watchdog, log: FilteringBoundLogger) -> None:
        self.engine = engine
        self.assignments: dict[str, Assignment] = {}
        self._executions: dict[str, Assignment] = {}  # The same, by execution id.
        self.endings: Counter[str] = Counter()
        self.meter = Meter(engine)
        self.has_news = Wakeup()
        self.has_room = Wakeup()
        self.stepper = Stepper(engine, self.collect, self.has_news.notify, watchdog)
        self.trial: Quarantine | None = None
        self.claims_made = 0  # Every job that those calls gave this worker has been admitted.
        self._fetcher = fetcher
        self._preparer = Preparer(engine, watchdog, log)
        self._slow_starts: dict[asyncio.Task[None], Assignment] = {}
        self._log = log

    async def admit(self, claimed: list[Assignment]) -> None:
        for assignment in claimed:
            if earlier := self.assignments.get(assignment.id):  # It was taken from us, and we have it again.
                self.dismiss(earlier, "taken")
            self.assignments[assignment.id] = assignment
            self._executions[assignment.execution_id] = assignment
            self.meter.note_claimed(assignment)
        if (suspect := claimed[0]).claim.is_suspect:  # It comes by itself.
            self._log.warning("job_on_trial", job_id=suspect.id, crashes=suspect.claim.crashes)
            self.trial = Quarantine(self.engine, self.stepper, suspect)
            self._start_later(suspect)
            self.has_news.notify()
            return
        for assignment, outcome in zip(claimed, await self._preparer.prepare_quick(claimed), strict=True):
            if outcome:
                self._start(assignment, outcome)
            else:
                self._start_later(assignment)

    @property
    def preparing(self) -> Collection[Assignment]:
        return self._slow_starts.values()

    def room(self, priority: Priority) -> Room:
        """The engine's room, less what the jobs still being prepared will take."""
        room = self.engine.room(priority)
        jobs = 0 if self.trial else room.jobs - len(self._preparing_at(priority))
        return room._replace(jobs=jobs, cache_tokens=room.cache_tokens - self.promised_tokens(priority))

    def promised_tokens(self, priority: Priority) -> int:
        return sum(each.claim.expected_tokens for each in self._preparing_at(priority))

    def room_for_images(self, priority: Priority) -> int:
        return _MOST_ENCODING - sum(bool(each.claim.images) for each in self.preparing if each.priority == priority)

    def collect(self) -> None:
        """Pass the engine's updates to their assignments."""
        self.meter.note_updates(updates := self.engine.take_updates())
        for update in updates:
            if assignment := self._executions.get(update.job_id):
                assignment.absorb(update)
                if update.ending or update.prefilled:
                    self.has_room.notify()

    def stop(self, assignment: Assignment, reason: FinishReason) -> None:
        """End a job with the text that it has, whatever ending it may just have reached by itself."""
        self.engine.cancel(assignment.execution_id, reason)
        self.collect()
        assignment.stop(reason)
        self.has_news.notify()

    def stop_overdue(self) -> float | None:
        """Returns the seconds until the next job runs out of time."""
        self.collect()  # A job may have ended in time and not yet have said so.
        now, waits = time.monotonic(), []
        for assignment in self.assignments.values():
            if assignment.deadline and not assignment.ending:
                if assignment.deadline <= now:
                    self.stop(assignment, "timeout")
                else:
                    waits.append(assignment.deadline - now)
        return min(waits, default=None)

    def hand_back(self) -> None:
        for assignment in self.assignments.values():
            assignment.handing_back = True
        self.has_news.notify()

    def dismiss(self, assignment: Assignment, outcome: str) -> None:
        """Forget a job that Redis no longer counts as ours."""
        del self.assignments[assignment.id]
        assignment.dismissed = True
        self.engine.cancel(assignment.execution_id)
        self.collect()  # Its last update completes its usage.
        del self._executions[assignment.execution_id]
        if self.trial and assignment is self.trial.suspect:
            self.end_trial()
        self.meter.note_left(assignment)
        self.endings[outcome] += 1
        self.has_room.notify()
        error = {"error": assignment.ending.code} if isinstance(assignment.ending, JobFailed) else {}
        self._log.info("job_left", job_id=assignment.id, outcome=outcome, **error, **dict(assignment.usage))

    def end_trial(self) -> None:
        if self.trial:
            self.trial.end()
        self.trial = None
        self.stepper.wake()
        self.has_room.notify()

    def close(self) -> None:
        """Stop preparing jobs."""
        for assignment in self.assignments.values():
            assignment.dismissed = True
        for task in self._slow_starts:
            task.cancel()
        self._preparer.close()

    def _preparing_at(self, priority: Priority) -> list[Assignment]:
        """Those at this priority or a more urgent one."""
        return [each for each in self.preparing if PRIORITIES.index(each.priority) <= PRIORITIES.index(priority)]

    def _start_later(self, assignment: Assignment) -> None:
        self._slow_starts[task := asyncio.create_task(self._start_when_ready(assignment))] = assignment
        task.add_done_callback(self._slow_starts.pop)
        task.add_done_callback(lambda _: self.has_room.notify())

    async def _start_when_ready(self, assignment: Assignment) -> None:
        if self.trial:
            await self.trial.may_begin.wait()
        try:
            await self._fetcher.complete(assignment)
            if not assignment.is_over:
                self._start(assignment, await self._preparer.prepare_slow(assignment))
        except JobFailed as failure:
            self._start(assignment, failure)
        except RuntimeError as error:  # Images are encoded on the device.
            self.stepper.fail(error)

    def _start(self, assignment: Assignment, job: Prepared | JobFailed) -> None:
        if assignment.is_over:
            self.engine.cancel(assignment.execution_id)  # It may have been prepared all the same.
            return
        if isinstance(job, JobFailed):
            assignment.fail(job)
        else:
            assignment.start(job, self.engine.info.revision)
            self.engine.add(job, assignment.arrival)
            self.meter.note_started(assignment)
            self._log.info(
                "job_started", job_id=assignment.id, prompt_tokens=job.prompt_tokens, priority=assignment.priority
            )
            self.stepper.wake()
        self.has_news.notify()
