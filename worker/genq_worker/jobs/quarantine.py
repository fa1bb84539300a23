"""A job that has been on several workers that died is run alone for a while, so that another death is its own."""

import asyncio

from genq_engine.interface import Backend
from genq_worker.jobs.assignment import Assignment, Report
from genq_worker.runtime.stepper import Stepper


class Quarantine:
    """The worker's other jobs are paused meanwhile, and it claims no more.

    The suspect is touched only while Redis has it down as on trial, and the others only while it does not.
    """

    def __init__(self, engine: Backend, stepper: Stepper, suspect: Assignment) -> None:
        self.suspect = suspect
        self.may_begin = asyncio.Event()
        self._engine = engine
        self._stepper = stepper
        self._others_have_stopped = False
        # It resumes near the token that may have done the harm. Doubling catches one that does it later.
        self._tokens_to_pass = 8 << min(suspect.claim.crashes, 20)
        engine.run_only(suspect.execution_id)

    def role_of(self, assignment: Assignment) -> str:
        self._others_have_stopped |= not self._stepper.is_stepping  # Their last step may be one that hangs.
        if not self._others_have_stopped:
            return "next" if assignment is self.suspect else ""
        if assignment is not self.suspect:
            return "paused"
        written_here = assignment.usage.completion_tokens - assignment.inherited_tokens
        return "trial" if written_here < self._tokens_to_pass else ""

    def note_stored(self, assignment: Assignment, report: Report) -> bool:
        """Returns whether the suspect is now cleared."""
        if assignment is self.suspect and report.role == "trial":
            self.may_begin.set()
        return assignment is self.suspect and not report.role and self.may_begin.is_set()

    def end(self) -> None:
        self.may_begin.set()
        self._engine.run_only(None)
