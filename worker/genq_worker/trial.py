"""A job that has been on several workers that died is run alone for a while, so that another death is its own."""

from genq_engine import Engine
from genq_worker.assignment import Assignment, Report


class Trial:
    """The worker's other jobs are paused meanwhile, and it claims no more."""

    def __init__(self, engine: Engine) -> None:
        self.suspect: Assignment | None = None
        self._engine = engine
        self._tokens_to_pass = 0

    def begin(self, suspect: Assignment) -> None:
        self.suspect = suspect
        # It resumes near the token that may have done the harm. Doubling catches one that does it later.
        self._tokens_to_pass = suspect.usage.completion_tokens + (8 << suspect.claim.crashes)
        self._engine.run_only(suspect.id)

    def role_of(self, assignment: Assignment) -> str:
        if assignment is self.suspect:
            return "trial" if assignment.usage.completion_tokens < self._tokens_to_pass else ""
        return "paused" if self.suspect else ""

    def is_passed_by(self, assignment: Assignment, stored: Report) -> bool:
        """Only once Redis knows, or the suspect could be blamed for what the others do."""
        return assignment is self.suspect and not stored.role

    def end(self) -> None:
        self.suspect = None
        self._engine.run_only(None)
