"""The jobs that a worker holds, and the one place where they enter and leave its engine."""

import asyncio
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend, Prepared, Room
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.assignment import Assignment
from genq_worker.jobs.preparing import Preparer
from genq_worker.jobs.quarantine import Quarantine
from genq_worker.observe.meter import Meter
from genq_worker.runtime.stepper import Stepper

MOST_ENCODING = 2  # Jobs whose images are being encoded, at one priority. Any more are left for other workers.


class Wakeups(NamedTuple):
    claimer: Wakeup  # Notified when there may be a job to claim, or room for one.
    reporter: Wakeup  # Notified when there may be something to report.


class ActiveJobs:
    """Used from the event loop only."""

    def __init__(
        self,
        engine: Backend,
        stepper: Stepper,
        preparer: Preparer,
        quarantine: Quarantine,
        meter: Meter,
        wakeups: Wakeups,
        log: FilteringBoundLogger,
    ) -> None:
        self.claims_made = 0  # Calls to the claim script. Every job that they returned has been admitted.
        self._engine = engine
        self._stepper = stepper
        self._preparer = preparer
        self._quarantine = quarantine
        self._meter = meter
        self._wakeups = wakeups
        self._log = log
        self._by_job_id: dict[str, Assignment] = {}
        self._by_execution_id: dict[str, Assignment] = {}
        self._slow_starts: dict[asyncio.Task[None], Assignment] = {}

    def __len__(self) -> int:
        return len(self._by_job_id)

    def __iter__(self) -> Iterator[Assignment]:
        """In the order in which they were claimed."""
        return iter(self._by_job_id.values())

    def get(self, job_id: str) -> Assignment | None:
        return self._by_job_id.get(job_id)

    async def admit(self, claimed: list[Assignment]) -> None:
        for assignment in claimed:
            if earlier := self._by_job_id.get(assignment.id):  # This worker lost the job, and has claimed it again.
                self.dismiss(earlier, "taken")
            self._by_job_id[assignment.id] = assignment
            self._by_execution_id[assignment.execution_id] = assignment
            self._meter.note_claimed(assignment)
        if claimed[0].claim.is_suspect:
            suspect = claimed[0]  # A suspect is claimed by itself.
            self._quarantine.begin(suspect)
            self._start_later(suspect)
            self._wakeups.reporter.notify()
            return
        for assignment, outcome in zip(claimed, await self._preparer.prepare_quick(claimed), strict=True):
            if outcome:
                self._start(assignment, outcome)
            else:
                self._start_later(assignment)
        self._stepper.wake()  # Only now, so that an idle engine starts them all in one step.

    @property
    def preparing(self) -> Collection[Assignment]:
        return self._slow_starts.values()

    def room(self, priority: Priority) -> Room:
        """The engine's room, less what the jobs still being prepared will take."""
        room = self._engine.room(priority)
        jobs = 0 if self._quarantine.suspect else room.jobs - len(self._preparing_at(priority))
        return room._replace(jobs=jobs, cache_tokens=room.cache_tokens - self.promised_tokens(priority))

    def promised_tokens(self, priority: Priority) -> int:
        return sum(each.claim.expected_tokens for each in self._preparing_at(priority))

    def room_for_images(self, priority: Priority) -> int:
        encoding = [each for each in self.preparing if each.claim.images and each.priority == priority]
        return MOST_ENCODING - len(encoding)

    def collect(self) -> None:
        """Pass the engine's updates to their assignments."""
        if not (updates := self._engine.take_updates()):
            return
        self._meter.note_updates(updates)
        for update in updates:
            if assignment := self._by_execution_id.get(update.job_id):
                assignment.add_update(update)
                if update.ending or update.prefilled:
                    self._wakeups.claimer.notify()

    def stop(self, assignment: Assignment, reason: FinishReason) -> None:
        """End a job with the text that it has, whatever ending it may just have reached by itself."""
        self._engine.cancel(assignment.execution_id, reason)
        self.collect()
        assignment.stop(reason)
        self._wakeups.reporter.notify()

    def stop_overdue(self) -> float | None:
        """Stop the jobs that are past their timeout. Returns the seconds until the next one will be."""
        self.collect()  # A job may have ended in time and not yet have said so.
        now, waits = time.monotonic(), []
        for assignment in self:
            if assignment.deadline and not assignment.ending:
                if assignment.deadline <= now:
                    self.stop(assignment, "timeout")
                else:
                    waits.append(assignment.deadline - now)
        return min(waits, default=None)

    def hand_back(self) -> None:
        for assignment in self:
            assignment.handing_back = True
        self._wakeups.reporter.notify()

    def dismiss(self, assignment: Assignment, outcome: str) -> None:
        """Forget a job that Redis no longer counts as this worker's."""
        del self._by_job_id[assignment.id]
        assignment.dismissed = True
        self._engine.cancel(assignment.execution_id)
        self.collect()  # Its last update completes its usage.
        del self._by_execution_id[assignment.execution_id]
        self._quarantine.note_left(assignment)
        self._meter.note_left(assignment, outcome)
        self._wakeups.claimer.notify()
        error = {"error": assignment.ending.code} if isinstance(assignment.ending, JobFailed) else {}
        self._log.info("job_left", job_id=assignment.id, outcome=outcome, **error, **dict(assignment.usage))

    def close(self) -> None:
        """Stop preparing jobs."""
        for assignment in self:
            assignment.dismissed = True
        for task in self._slow_starts:
            task.cancel()
        self._preparer.close()

    def _preparing_at(self, priority: Priority) -> list[Assignment]:
        """The jobs being prepared at this priority or a more urgent one."""
        return [each for each in self.preparing if PRIORITIES.index(each.priority) <= PRIORITIES.index(priority)]

    def _start_later(self, assignment: Assignment) -> None:
        task = asyncio.create_task(self._start_when_ready(assignment))
        self._slow_starts[task] = assignment
        task.add_done_callback(self._slow_starts.pop)
        task.add_done_callback(lambda _: self._wakeups.claimer.notify())

    async def _start_when_ready(self, assignment: Assignment) -> None:
        await self._quarantine.wait_until_suspect_may_begin()
        try:
            await self._preparer.fetch(assignment)
            if not assignment.is_over:
                self._start(assignment, await self._preparer.prepare_slow(assignment))
                self._stepper.wake()
        except JobFailed as failure:
            self._start(assignment, failure)
        except RuntimeError as error:  # Images are encoded on the device.
            self._stepper.fail(error)

    def _start(self, assignment: Assignment, job: Prepared | JobFailed) -> None:
        if assignment.is_over:
            self._engine.cancel(assignment.execution_id)  # It may have been prepared all the same.
            return
        if isinstance(job, JobFailed):
            assignment.fail(job)
        else:
            assignment.start(job, self._engine.info.revision)
            self._engine.add(job, assignment.arrival)
            self._meter.note_started(assignment)
            self._log.info(
                "job_started", job_id=assignment.id, prompt_tokens=job.prompt_tokens, priority=assignment.priority
            )
        self._wakeups.reporter.notify()
