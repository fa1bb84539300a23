"""After a step, and on a timer: one round trip that publishes, renews leases and reads the cancel keys."""

import time

from genq_worker.link import Link
from genq_worker.roster import Roster
from genq_worker.settings import WorkerSettings

_POLL_INTERVAL = 0.1  # During a long step, finds a cancel key that was not announced, and tokens left unreported.


class Reporter:
    def __init__(self, settings: WorkerSettings, roster: Roster, link: Link) -> None:
        self._settings = settings
        self._roster = roster
        self._link = link
        self._next_renewal = 0.0
        self._stopping = False

    def stop_when_empty(self) -> None:
        self._stopping = True
        self._roster.has_news.ring()

    async def run(self) -> None:
        roster = self._roster
        while roster.assignments or not self._stopping:
            next_timeout = roster.stop_overdue() or _POLL_INTERVAL
            await roster.has_news.wait(min(next_timeout, _POLL_INTERVAL, self._settings.renewal_interval))
            steps = roster.stepper.steps
            roster.collect()
            if not roster.assignments or await self._report():
                roster.stepper.note_reported(steps)

    async def _report(self) -> bool:
        """Returns whether Redis took it."""
        roster, began = self._roster, time.monotonic()
        # Newest first: each job that is handed back goes in front of the one before.
        assignments = list(reversed(roster.assignments.values()))
        reports = [
            assignment.report(roster.trial.role_of(assignment) if roster.trial else "") for assignment in assignments
        ]
        renewing = began >= self._next_renewal
        verdicts = await self._link.attempt(
            "report",
            reports=reports,
            crash=bool(roster.stepper.device_error) and self._settings.crash_terms,
            affinity=self._settings.affinity,
            renew=self._settings.lease_ms if renewing else 0,
            fingerprint=roster.engine.checkpoint.fingerprint,
        )
        if verdicts is None:
            return False
        if renewing:
            self._next_renewal = began + self._settings.renewal_interval
        for assignment, report, verdict in zip(assignments, reports, verdicts, strict=True):
            if roster.assignments.get(assignment.id) is not assignment or verdict == b"full":
                continue
            if verdict in (b"done", b"lost"):
                roster.dismiss(assignment, report.ending if verdict == b"done" else "taken")
                continue
            if not report.ending:  # A report whose ending was refused wrote nothing.
                assignment.confirm(report)
                if roster.trial and roster.trial.note_stored(assignment, report):
                    roster.end_trial()
            if verdict == b"cancel":
                roster.stop(assignment, "cancelled")
        return b"full" not in verdicts
