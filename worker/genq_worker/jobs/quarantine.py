"""Finds the job that is killing workers. Redis's side of this is shared/quarantine.lua.

A job that has been on several workers that died is a suspect. The worker that claims it pauses its other jobs, claims
no more, and runs the suspect alone for a while. If that worker dies too, only the suspect is blamed.
"""

import asyncio
from typing import Any

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend
from genq_protocol import JobFailed
from genq_protocol.store import records
from genq_protocol.store.wakeup import Wakeup
from genq_worker.jobs.assignment import Assignment
from genq_worker.runtime.stepper import Stepper
from genq_worker.settings import WorkerSettings

# A job's role, as Redis stores it.
_NO_ROLE = ""
_WAITING = "next"  # The suspect, until the other jobs have paused.
_RUNNING_ALONE = "trial"
_PAUSED = "paused"


def crash_terms(settings: WorkerSettings) -> dict[str, Any]:
    """What a script needs in order to count a worker's death against a job, and to fail the job at the last one."""
    message = f"{settings.attempts} workers died or hung with this job, the last of them running it alone."
    failure = JobFailed("worker_lost", message)
    error = {"code": failure.code, "message": failure.message}
    return {"attempts": settings.attempts, "error": error, "outcome": records.failure_fields(failure, settings.name)}


class Quarantine:
    """The suspect begins only once Redis has stored that it runs alone, so a death is never blamed on the wrong job."""

    def __init__(self, engine: Backend, stepper: Stepper, claimer: Wakeup, log: FilteringBoundLogger) -> None:
        self.suspect: Assignment | None = None
        self._engine = engine
        self._stepper = stepper
        self._claimer = claimer
        self._log = log
        self._may_begin = asyncio.Event()
        self._others_have_stopped = False

    def begin(self, suspect: Assignment) -> None:
        self._log.warning("job_on_trial", job_id=suspect.id, crashes=suspect.claim.crashes)
        self.suspect = suspect
        self._may_begin.clear()
        self._others_have_stopped = False
        self._engine.run_only(suspect.execution_id)

    async def wait_until_suspect_may_begin(self) -> None:
        if self.suspect:
            await self._may_begin.wait()

    def role_of(self, assignment: Assignment) -> str:
        """The role to give in the job's next report."""
        if not self.suspect:
            return _NO_ROLE
        self._others_have_stopped |= not self._stepper.is_stepping  # Their last step may be one that hangs.
        if not self._others_have_stopped:
            return _WAITING if assignment is self.suspect else _NO_ROLE
        if assignment is not self.suspect:
            return _PAUSED
        return _NO_ROLE if _has_passed(assignment) else _RUNNING_ALONE

    def note_role_stored(self, assignment: Assignment, role: str) -> None:
        if assignment is not self.suspect:
            return
        if role == _RUNNING_ALONE:
            self._may_begin.set()
        elif role == _NO_ROLE and self._may_begin.is_set():
            self._end()

    def note_left(self, assignment: Assignment) -> None:
        if assignment is self.suspect:
            self._end()

    def _end(self) -> None:
        self.suspect = None
        self._may_begin.set()
        self._engine.run_only(None)
        self._stepper.wake()
        self._claimer.notify()


def _has_passed(suspect: Assignment) -> bool:
    """A suspect resumes near the token that may have done the harm, so a few tokens are usually enough.

    The number doubles with each crash, which catches a job that does its harm later.
    """
    tokens_to_pass = 8 << min(suspect.claim.crashes, 20)
    return suspect.completion_tokens - suspect.inherited_tokens >= tokens_to_pass
