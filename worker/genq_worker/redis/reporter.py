"""Reports on all of a worker's jobs, after a step and on a timer. One call logs events and checks for cancels."""

import asyncio

from genq_protocol import End
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.active import ActiveJobs
from genq_worker.jobs.assignment import Assignment
from genq_worker.jobs.quarantine import Quarantine, crash_terms
from genq_worker.jobs.reports import Report, awaits_upload, has_more_to_report, next_report
from genq_worker.redis.session import RedisSession, attempt
from genq_worker.redis.transfers import Uploader
from genq_worker.runtime.stepper import Stepper
from genq_worker.settings import WorkerSettings

# During a long step, polling finds a cancel that was not announced, and sends tokens that were left unreported.
_POLL_INTERVAL = 0.1


class Reporter:
    def __init__(
        self,
        settings: WorkerSettings,
        active_jobs: ActiveJobs,
        stepper: Stepper,
        quarantine: Quarantine,
        session: RedisSession,
        wakeup: Wakeup,
    ) -> None:
        self._settings = settings
        self._active_jobs = active_jobs
        self._stepper = stepper
        self._quarantine = quarantine
        self._session = session
        self._wakeup = wakeup
        self._uploader = Uploader(session.store)
        self._uploading: set[Assignment] = set()
        self._stopping = False

    def stop_when_empty(self) -> None:
        self._stopping = True
        self._wakeup.notify()

    async def run(self) -> None:
        active_jobs = self._active_jobs
        async with asyncio.TaskGroup() as uploads:
            while active_jobs or not self._stopping:
                next_timeout = active_jobs.stop_overdue() or _POLL_INTERVAL
                await self._wakeup.wait(min(next_timeout, _POLL_INTERVAL))
                steps = self._stepper.steps
                active_jobs.collect()
                if not active_jobs or await self._report(uploads):
                    self._stepper.note_reported(steps)

    async def _upload(self, assignment: Assignment, end: End) -> None:
        await self._uploader.upload(assignment, end)
        self._uploading.remove(assignment)
        self._wakeup.notify()

    async def _report(self, uploads: asyncio.TaskGroup) -> bool:
        """Returns whether Redis accepted the report."""
        # Newest first: each job that is handed back goes in front of the one before.
        assignments = list(self._active_jobs)[::-1]
        reports = [next_report(assignment, self._quarantine.role_of(assignment)) for assignment in assignments]
        for assignment in assignments:  # Only now has it written the events that come before its end event.
            if awaits_upload(assignment) and assignment not in self._uploading:
                self._uploading.add(assignment)
                uploads.create_task(self._upload(assignment, assignment.end_event()))
        call = self._session.call(
            "report",
            *(part for report in reports for part in report.outcome),
            reports=[(*report[:-1], len(report.outcome)) for report in reports],
            crash=crash_terms(self._settings) if self._stepper.device_error else False,
            affinity=self._settings.affinity,
            **self._session.describe_worker(),
        )
        verdicts = await attempt(call)
        if verdicts is None:
            return False
        for assignment, report, verdict in zip(assignments, reports, verdicts, strict=True):
            if self._active_jobs.get(assignment.id) is assignment and verdict != b"full":
                self._apply_verdict(assignment, report, verdict)
        return b"full" not in verdicts

    def _apply_verdict(self, assignment: Assignment, report: Report, verdict: bytes) -> None:
        if verdict == b"lost":
            self._active_jobs.dismiss(assignment, "taken")
            return
        if verdict == b"done":
            self._active_jobs.dismiss(assignment, "handed back" if report.ending == "too long" else report.ending)
            return
        if not report.ending or verdict == b"largest":  # A report whose ending was refused wrote nothing.
            assignment.events.confirm(report.last_seq)
            self._quarantine.note_role_stored(assignment, report.role)
        if verdict == b"cancel":
            self._active_jobs.stop(assignment, "cancelled")
        elif verdict == b"largest":
            assignment.end_here()
        if has_more_to_report(assignment):
            self._wakeup.notify()
