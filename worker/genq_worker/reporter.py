"""After a step, and on a timer: one round trip that publishes events and reads the cancel keys."""

import asyncio

from genq_protocol import End
from genq_worker.assignment import Assignment
from genq_worker.link import Link
from genq_worker.presence import describe_worker
from genq_worker.roster import Roster
from genq_worker.settings import WorkerSettings
from genq_worker.uploading import Uploader

_POLL_INTERVAL = 0.1  # During a long step, finds a cancel key that was not announced, and tokens left unreported.


class Reporter:
    def __init__(self, settings: WorkerSettings, roster: Roster, link: Link) -> None:
        self._settings = settings
        self._roster = roster
        self._link = link
        self._uploader = Uploader(link.store)
        self._uploading: set[Assignment] = set()
        self._stopping = False

    def stop_when_empty(self) -> None:
        self._stopping = True
        self._roster.has_news.ring()

    async def run(self) -> None:
        roster = self._roster
        async with asyncio.TaskGroup() as uploads:
            while roster.assignments or not self._stopping:
                next_timeout = roster.stop_overdue() or _POLL_INTERVAL
                await roster.has_news.wait(min(next_timeout, _POLL_INTERVAL))
                steps = roster.stepper.steps
                roster.collect()
                if not roster.assignments or await self._report(uploads):
                    roster.stepper.note_reported(steps)

    async def _upload(self, assignment: Assignment, end: End) -> None:
        await self._uploader.upload(assignment, end)
        self._uploading.remove(assignment)
        self._roster.has_news.ring()

    async def _report(self, uploads: asyncio.TaskGroup) -> bool:
        """Returns whether Redis took it."""
        roster = self._roster
        # Newest first: each job that is handed back goes in front of the one before.
        assignments = list(reversed(roster.assignments.values()))
        reports = [
            assignment.report(roster.trial.role_of(assignment) if roster.trial else "") for assignment in assignments
        ]
        for assignment in assignments:  # Only now has it written the events that come before its end event.
            if assignment.awaits_upload and assignment not in self._uploading:
                self._uploading.add(assignment)
                uploads.create_task(self._upload(assignment, assignment.end_event()))
        verdicts = await self._link.attempt(
            "report",
            *(part for report in reports for part in report.outcome),
            reports=[(*report[:-1], len(report.outcome)) for report in reports],
            crash=bool(roster.stepper.device_error) and self._settings.crash_terms,
            affinity=self._settings.affinity,
            **describe_worker(self._settings, roster.engine, self._link),
        )
        if verdicts is None:
            return False
        for assignment, report, verdict in zip(assignments, reports, verdicts, strict=True):
            if roster.assignments.get(assignment.id) is not assignment or verdict == b"full":
                continue
            if verdict in (b"done", b"lost"):
                outcome = "handed back" if report.ending == "too long" else report.ending
                roster.dismiss(assignment, outcome if verdict == b"done" else "taken")
                continue
            if not report.ending or verdict == b"largest":  # A report whose ending was refused wrote nothing.
                assignment.confirm(report)
                if roster.trial and roster.trial.note_stored(assignment, report):
                    roster.end_trial()
            if verdict == b"cancel":
                roster.stop(assignment, "cancelled")
            elif verdict == b"largest":
                assignment.end_here()
            if assignment.has_more_to_report:
                roster.has_news.ring()
        return b"full" not in verdicts
