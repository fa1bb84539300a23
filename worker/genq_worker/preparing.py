"""Turns claims into the engine's jobs, off the event loop and so that a slow one holds up no other."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from structlog.typing import FilteringBoundLogger

from genq_engine import Engine, Job
from genq_protocol import JobFailed, Request
from genq_protocol.prompts import as_chat, images_in
from genq_protocol.result import last_start
from genq_protocol.store import records
from genq_worker.assignment import Assignment

_COMPILING_THREADS = 4


class Preparer:
    def __init__(self, engine: Engine, log: FilteringBoundLogger) -> None:
        self._engine = engine
        self._log = log
        self._for_grammars = ThreadPoolExecutor(_COMPILING_THREADS, "genq-grammars")
        self._for_images = ThreadPoolExecutor(1, "genq-images")

    async def prepare(self, claimed: list[Assignment]) -> list["Job | JobFailed | asyncio.Future[Job | JobFailed]"]:
        """Returns once the quick ones are ready. Each of the rest has a future."""
        outcomes = await asyncio.to_thread(lambda: [self._prepare_if_quick(assignment) for assignment in claimed])
        loop = asyncio.get_running_loop()
        return [
            loop.run_in_executor(self._threads_for(outcome), self._prepare, assignment, outcome)
            if isinstance(outcome, Request)
            else outcome
            for assignment, outcome in zip(claimed, outcomes, strict=True)
        ]

    def close(self) -> None:
        for threads in (self._for_grammars, self._for_images):
            threads.shutdown(wait=False, cancel_futures=True)

    def _threads_for(self, request: Request) -> ThreadPoolExecutor | None:
        """None for a request that is quick to prepare."""
        if images_in(as_chat(request.messages) + as_chat(request.sampling.negative_prompt)):
            return self._for_images
        return self._for_grammars if request.sampling.constraint or request.must_call else None

    def _prepare_if_quick(self, assignment: Assignment) -> Job | JobFailed | Request:
        try:
            request = self._read(assignment)
        except Exception as error:
            return self._failure(assignment, error)
        assignment.set_timeout(request.timeout)
        return request if self._threads_for(request) else self._prepare(assignment, request)

    def _read(self, assignment: Assignment) -> Request:
        request, started = records.read_request(assignment.claim.data), last_start(assignment.log)
        same_weights = assignment.claim.fingerprint.decode() == self._engine.checkpoint.fingerprint
        if assignment.has_output and not same_weights:
            raise JobFailed("model_changed", "No worker is left with the weights that began this text. Retry the job.")
        sampling = started.sampling if started and same_weights else request.sampling
        return request.model_copy(update={"sampling": sampling, "priority": assignment.priority})

    def _prepare(self, assignment: Assignment, request: Request) -> Job | JobFailed:
        try:
            return self._engine.prepare(assignment.id, request, assignment.progress, lambda: assignment.is_over)
        except Exception as error:
            return self._failure(assignment, error)

    def _failure(self, assignment: Assignment, error: Exception) -> JobFailed:
        """One job must not take the worker down. The message may quote its prompt, so it is not logged."""
        if isinstance(error, JobFailed):
            return error
        self._log.error("job_broke", job_id=assignment.id, error=type(error).__name__)
        return JobFailed("internal_error", f"The worker could not prepare the job: {error!r}")
