"""Keeps the device busy by launching each step before the previous step's tokens have reached the host.

A step that is launched but not yet recorded is in flight. The scheduler plans the next step as if it had finished,
with a placeholder for each token that it is drawing. The executor replaces the placeholders on the device.
"""

from genq_engine.core.job import Job
from genq_engine.core.plan import ResultEntry, StepResult
from genq_engine.core.scheduler import Scheduler
from genq_engine.core.speculation.speculator import Speculator


class Overlap:
    def __init__(self, scheduler: Scheduler[Job], speculator: Speculator, is_on: bool) -> None:
        self._scheduler = scheduler
        self._speculator = speculator
        self._is_on = is_on
        self._in_flight: StepResult | None = None

    def allows_drafts(self, jobs: list[Job]) -> bool:
        """A draft is made from a job's last token, so a step with drafts cannot overlap the step before it."""
        if not self._is_on:
            return True
        return self._in_flight is None and self._speculator.would_help_most(jobs)

    def defer(self, result: StepResult) -> bool:
        """Leave a result in flight until the next step. False if it has to be recorded now."""
        if not self._is_on or not all(map(_can_be_planned_past, result)):
            return False
        entries = [outcome.planned for outcome in result]
        if self._speculator.would_help_most([entry.job for entry in entries if entry.draws]):
            return False
        for entry in entries:
            if entry.job.running:
                self._scheduler.mark_written(entry.chunk)
                entry.is_written = True
                if entry.draws:
                    entry.job.await_token()
        self._in_flight = result
        return True

    def take_in_flight(self) -> StepResult | None:
        result, self._in_flight = self._in_flight, None
        return result


def _can_be_planned_past(outcome: ResultEntry) -> bool:
    """Whether nothing about the job's next step is unknown, except for the id of one token."""
    entry = outcome.planned
    ends_without_a_token = entry.chunk.samples and not entry.draws
    return not (entry.draft or entry.scored_ids or outcome.failure or ends_without_a_token)
