"""A job that this worker has claimed, and how far it has got."""

import time
from typing import NamedTuple

from genq_engine.interface import Ending, Prepared, Size, TooLong, Update
from genq_protocol import End, FinishReason, JobFailed, Started, Usage
from genq_protocol.events import Error
from genq_protocol.store import layout
from genq_worker.jobs.events import EventWriter
from genq_worker.jobs.transcript import Transcript
from genq_worker.settings import WorkerSettings


class Claim(NamedTuple):
    """One entry of the claim script's reply. Times are milliseconds."""

    id: bytes
    queue: bytes
    data: bytes  # Empty if the request is large, and has to be fetched.
    base: int  # The seq before the log's first event.
    last_seq: int
    crashes: int
    age: int  # Since it was submitted.
    ran: int  # Its running time under earlier claims.
    fingerprint: bytes
    is_suspect: int
    images: int
    expected_tokens: int

    @property
    def has_log(self) -> bool:
        return self.last_seq > self.base


class Outgrown(NamedTuple):
    """A job is too long for this worker. The next report asks Redis to pass it to a larger one."""

    needs: Size
    last_update: Update  # Applied only if Redis answers that there is no larger worker.


class Uploaded(NamedTuple):
    """What the last report of a job must carry once the upload of its large result is over."""

    end: End
    outcome: list[bytes]  # Empty unless Redis refused the upload.


class Assignment:
    def __init__(self, claim: Claim, execution: str, settings: WorkerSettings, arrival: int | None = None) -> None:
        """`arrival` is the place in the engine's order that was kept for the job, if one was."""
        self.id = claim.id.decode()
        self.claim = claim
        self.execution = execution
        self.execution_id = f"{self.id}:{execution}"  # RQ's name for this claim of the job, and the engine's id for it.
        self.arrival = arrival
        self.model, self.priority = layout.parse_queue_name(claim.queue.decode())
        self.settings = settings
        self._claimed = time.monotonic()
        self.events = EventWriter(claim.last_seq, submitted=self._claimed - claim.age / 1000)
        self.is_log_loaded = not claim.has_log
        self.inherited_tokens = 0  # Those that earlier workers wrote.
        self.prepared: Prepared | None = None
        self.completion_tokens = 0
        self.cached_tokens: int | None = None
        self.deadline: float | None = None
        self.ending: Ending | None = None
        self.outgrown: Outgrown | None = None
        self.uploaded: Uploaded | None = None
        self.handing_back = False
        self.dismissed = False
        self._stopped_early = False

    @property
    def transcript(self) -> Transcript:
        return self.events.transcript

    @property
    def is_over(self) -> bool:
        """Whether this worker will do no more work on the job."""
        return bool(self.ending or self.outgrown or self.handing_back or self.dismissed)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prepared.prompt_tokens if self.prepared else 0,
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=self.completion_tokens,
        )

    def resume_from(self, transcript: Transcript) -> None:
        self.events.transcript = transcript
        self.inherited_tokens = self.completion_tokens = transcript.completion_tokens
        self.is_log_loaded = True

    def set_timeout(self, timeout: float | None) -> None:
        if timeout:
            self.deadline = self._claimed + timeout - self.claim.ran / 1000

    def start(self, prepared: Prepared, revision: str | None) -> None:
        self.prepared = prepared
        self.events.write(
            Started,
            worker=self.settings.name,
            attempt=self.claim.crashes + 1,
            sampling=prepared.sampling,
            prompt_tokens=prepared.prompt_tokens,
            revision=revision,
            prompt_time=prepared.prompt_time,
        )

    def fail(self, failure: JobFailed) -> None:
        if isinstance(failure, TooLong):
            self.outgrown = Outgrown(failure.needs, Update(self.execution_id, ending=failure))
        else:
            self.ending = failure

    def stop(self, reason: FinishReason) -> None:
        self.end_here()
        self.ending = reason

    def add_update(self, update: Update) -> None:
        self.completion_tokens += len(update.token_ids)
        if update.ending:
            self.cached_tokens = update.cached_tokens
        if update.needs:  # The last token is left for the next worker, since it would flush text held back.
            self.outgrown = Outgrown(update.needs, update)
        else:
            self._apply(update)

    def end_here(self) -> None:
        """If the job has outgrown this worker, end it here instead of passing it to a larger one."""
        if outgrown := self.outgrown:
            self.outgrown = None
            self._apply(outgrown.last_update)

    def flush_events(self) -> None:
        if self.prepared:
            self.events.flush(self.prepared.prompt_tokens)

    def end_event(self) -> End:
        if isinstance(self.ending, JobFailed):
            return self.events.make_end(
                usage=self.usage, error=Error(code=self.ending.code, message=self.ending.message)
            )
        early = {"stopped_early": True} if self.ending == "stop" and self._stopped_early else {}
        return self.events.make_end(usage=self.usage, finish_reason=self.ending, **early)

    def _apply(self, update: Update) -> None:
        self.events.add_update(update)
        self.ending = update.ending
        self._stopped_early = update.stopped_early
        if update.prompt_logprobs:  # One event for each step, so that none takes long to write or to read.
            self.flush_events()
