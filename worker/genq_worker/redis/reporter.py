"""After a step, and on a timer: one round trip that publishes events and reads the cancel keys."""

import asyncio

from genq_protocol import End
from genq_worker.jobs.active import ActiveJobs
from genq_worker.jobs.assignment import Assignment
from genq_worker.redis.heartbeat import describe_worker
from genq_worker.redis.session import RedisSession
from genq_worker.redis.uploading import Uploader
from genq_worker.settings import WorkerSettings

_POLL_INTERVAL = 0.1  # During a long step, finds a cancel key that was not announced, and tokens left unreported.


class Reporter:
    def __init__(self, settings: WorkerSettings, active_jobs: ActiveJobs, session: RedisSession) -> None:
        self._settings = settings
        self._active_jobs = active_jobs
        self._session = session
        self._uploader = Uploader(session.store)
        self._uploading: set[Assignment] = set()
        self._stopping = False

    def stop_when_empty(self) -> None:
        self._stopping = True
        self._active_jobs.has_news.notify()

    async def run(self) -> None:
        active_jobs = self._active_jobs
        async with asyncio.TaskGroup() as uploads:
            while active_jobs.assignments or not self._stopping:
                next_timeout = active_jobs.stop_overdue() or _POLL_INTERVAL
                await active_jobs.has_news.wait(min(next_timeout, _POLL_INTERVAL))
                steps = active_jobs.stepper.steps
                active_jobs.collect()
                if not active_jobs.assignments or await self._report(uploads):
                    active_jobs.stepper.note_reported(steps)

    async def _upload(self, assignment: Assignment, end: End) -> None:
        await self._uploader.upload(assignment, end)
        self._uploading.remove(assignment)
        self._active_jobs.has_news.notify()

    async def _report(self, uploads: asyncio.TaskGroup) -> bool:
        """Returns whether Redis took it."""
        active_jobs = self._active_jobs
        # Newest first: each job that is handed back goes in front of the one before.
        assignments = list(reversed(active_jobs.assignments.values()))
        reports = [
            assignment.report(active_jobs.trial.role_of(assignment) if active_jobs.trial else "")
            for assignment in assignments
        ]
        for assignment in assignments:  # Only now has it written the events that come before its end event.
            if assignment.awaits_upload and assignment not in self._uploading:
                self._uploading.add(assignment)
                uploads.create_task(self._upload(assignment, assignment.end_event()))
        verdicts = await self._session.attempt(
            "report",
            *(part for report in reports for part in report.outcome),
            reports=[(*report[:-1], len(report.outcome)) for report in reports],
            crash=bool(active_jobs.stepper.device_error) and self._settings.crash_terms,
            affinity=self._settings.affinity,
            **describe_worker(self._settings, active_jobs.engine, self._session),
        )
        if verdicts is None:
            return False
        for assignment, report, verdict in zip(assignments, reports, verdicts, strict=True):
            if active_jobs.assignments.get(assignment.id) is not assignment or verdict == b"full":
                continue
            if verdict in (b"done", b"lost"):
                outcome = "handed back" if report.ending == "too long" else report.ending
                active_jobs.dismiss(assignment, outcome if verdict == b"done" else "taken")
                continue
            if not report.ending or verdict == b"largest":  # A report whose ending was refused wrote nothing.
                assignment.confirm(report)
                if active_jobs.trial and active_jobs.trial.note_stored(assignment, report):
                    active_jobs.end_trial()
            if verdict == b"cancel":
                active_jobs.stop(assignment, "cancelled")
            elif verdict == b"largest":
                assignment.end_here()
            if assignment.has_more_to_report:
                active_jobs.has_news.notify()
        return b"full" not in verdicts
