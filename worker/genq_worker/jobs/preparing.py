"""Has the engine prepare claimed jobs. It works on threads, and a job that is slow to prepare holds up no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from genq_engine.interface import Backend, Prepared
from genq_protocol import JobFailed, Request
from genq_protocol.store import records
from genq_worker.jobs.assignment import Assignment
from genq_worker.redis.transfers import Fetcher
from genq_worker.runtime.threads import on_temporary_thread
from genq_worker.runtime.watchdog import Watchdog

T = TypeVar("T")
Outcome = Prepared | JobFailed


class Preparer:
    def __init__(self, engine: Backend, fetcher: Fetcher, watchdog: Watchdog, log: FilteringBoundLogger) -> None:
        self._engine = engine
        self._fetcher = fetcher
        self._watchdog = watchdog
        self._log = log
        self._for_quick = ThreadPoolExecutor(1, "genq-prepare")
        self._for_slow = ThreadPoolExecutor(4, "genq-prepare-slow")  # Grammars and huge prompts.

    async def prepare_quick(self, claimed: list[Assignment]) -> list[Outcome | None]:
        """Returns each job's outcome, or None for a job that needs `prepare_slow`."""
        return await _on(self._for_quick, lambda: [self._guarded(self._if_quick, each) for each in claimed])

    async def fetch(self, assignment: Assignment) -> None:
        """Fetch what `prepare_slow` needs and the claim did not carry."""
        await self._fetcher.complete(assignment)

    async def prepare_slow(self, assignment: Assignment) -> Outcome:
        request = await _on(self._for_slow, partial(self._guarded, self._read, assignment))
        if isinstance(request, JobFailed):
            return request
        prepare = partial(self._guarded, partial(self._prepare, request), assignment)
        if request.image_count:  # Encoding images is torch work.
            return await asyncio.wrap_future(on_temporary_thread(prepare))
        return await _on(self._for_slow, prepare)

    def close(self) -> None:
        for threads in (self._for_quick, self._for_slow):
            threads.shutdown(wait=False, cancel_futures=True)

    def _if_quick(self, assignment: Assignment) -> Prepared | None:
        if not (assignment.is_log_loaded and assignment.claim.data and records.is_small(assignment.claim.data)):
            return None
        request = self._read(assignment)
        is_slow = request.needs_grammar or request.image_count
        return None if is_slow else self._prepare(request, assignment)

    def _read(self, assignment: Assignment) -> Request:
        request = records.read_request(assignment.claim.data)
        started = assignment.transcript.started
        same_weights = assignment.claim.fingerprint.decode() == self._engine.info.fingerprint
        if assignment.transcript.has_output and not same_weights:
            raise JobFailed("model_changed", "No worker is left with the weights that began this text. Retry the job.")
        assignment.set_timeout(request.timeout)
        sampling = request.sampling
        if started and same_weights:  # Keep its sampling, but not the limits that the last worker cut down to its size.
            sampling = started.sampling.model_copy(update=sampling.model_dump(include={"max_tokens", "min_tokens"}))
        return request.model_copy(update={"sampling": sampling, "priority": assignment.priority})

    def _prepare(self, request: Request, assignment: Assignment) -> Prepared:
        def abandoned() -> bool:
            self._watchdog.note_progress()
            return assignment.is_over

        return self._engine.prepare(assignment.execution_id, request, assignment.transcript.progress, abandoned)

    def _guarded(self, work: Callable[[Assignment], T], assignment: Assignment) -> T | JobFailed:
        try:
            with self._watchdog.watching(f"Preparing job {assignment.id}"):
                return work(assignment)
        except JobFailed as failure:
            return failure
        except Exception as error:  # One job must not stop the worker. The message may quote a prompt: never log it.
            if self._engine.is_device_error(error):
                raise
            self._log.error("job_broke", job_id=assignment.id, error=type(error).__name__)
            return JobFailed("internal_error", f"The worker could not prepare the job: {error!r}")


async def _on(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work)
