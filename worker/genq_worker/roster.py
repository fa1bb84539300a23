"""The jobs that a worker holds, and the one place where they enter and leave its engine."""

import asyncio
import time
from collections import Counter

from structlog.typing import FilteringBoundLogger

from genq_engine import Engine, Job
from genq_protocol import FinishReason, JobFailed, Request
from genq_protocol.result import last_start, sampled_ids
from genq_protocol.store import records
from genq_protocol.store.bell import Bell
from genq_worker.assignment import Assignment
from genq_worker.stepper import Stepper


class Roster:
    """Used from the event loop only."""

    def __init__(self, engine: Engine, log: FilteringBoundLogger) -> None:
        self.engine = engine
        self.assignments: dict[str, Assignment] = {}
        self.endings: Counter[str] = Counter()
        self.has_news = Bell()
        self.has_room = Bell()
        self.stepper = Stepper(engine, self.has_news.ring)
        self._log = log

    async def admit(self, claimed: list[Assignment]) -> None:
        for assignment in claimed:
            if earlier := self.assignments.get(assignment.id):  # It was taken from us, and we have it again.
                self.dismiss(earlier, "lost")
            self.assignments[assignment.id] = assignment
        # Off the loop, because tokenising a long prompt would hold up every stream.
        prepared = await asyncio.to_thread(lambda: [self._prepare(assignment) for assignment in claimed])
        for assignment, outcome in zip(claimed, prepared, strict=True):
            if assignment.ending or self.assignments.get(assignment.id) is not assignment:
                continue
            if isinstance(outcome, JobFailed):
                assignment.ending = outcome
                continue
            job, request = outcome
            assignment.start(job, self.engine.checkpoint.revision, request.timeout)
            self.engine.add(job)
            self._log.info("job_started", job_id=job.id, prompt_tokens=job.prompt_tokens, priority=request.priority)
        self.stepper.wake()
        self.has_news.ring()

    def collect(self) -> None:
        """Pass the engine's updates to their assignments."""
        for update in self.engine.take_updates():
            if assignment := self.assignments.get(update.job_id):
                assignment.absorb(update)
                if update.ending or update.prefilled:
                    self.has_room.ring()

    def stop(self, assignment: Assignment, reason: FinishReason) -> None:
        """End a job with the text that it has, whatever ending it may just have reached by itself."""
        self.engine.cancel(assignment.id, reason)
        self.collect()
        assignment.ending = reason
        self.has_news.ring()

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
        self.has_news.ring()

    def dismiss(self, assignment: Assignment, outcome: str) -> None:
        """Forget a job that Redis no longer counts as ours."""
        del self.assignments[assignment.id]
        self.engine.cancel(assignment.id)
        self.collect()  # Discards its last updates before the id can be claimed again.
        self.endings[outcome] += 1
        self.has_room.ring()
        error = {"error": assignment.ending.code} if isinstance(assignment.ending, JobFailed) else {}
        self._log.info("job_left", job_id=assignment.id, outcome=outcome, **error, **dict(assignment.usage))

    def _prepare(self, assignment: Assignment) -> tuple[Job, Request] | JobFailed:
        try:
            request = records.read_request(assignment.claim.data)
            written, started = sampled_ids(assignment.log), last_start(assignment.log)
            same_weights = assignment.claim.fingerprint.decode() == self.engine.checkpoint.fingerprint
            if written and not same_weights:
                raise JobFailed(
                    "model_changed", "No worker is left with the weights that began this text. Retry the job."
                )
            sampling = started.sampling if started and same_weights else request.sampling
            request = request.model_copy(update={"sampling": sampling, "priority": assignment.priority})
            return self.engine.prepare(assignment.id, request, written), request
        except JobFailed as failure:
            return failure
        except Exception as error:  # One job must not take the worker down. The message may quote its prompt.
            self._log.error("job_broke", job_id=assignment.id, error=type(error).__name__)
            return JobFailed("internal_error", f"The worker could not prepare the job: {error!r}")
