"""A job that this worker has claimed: what the engine makes of it, turned into events for its log."""

import time
from collections import deque
from typing import Any, NamedTuple

from genq_engine.interface import Ending, Prepared, Size, TooLong, Update
from genq_protocol import End, Event, FinishReason, JobFailed, Started, Usage
from genq_protocol.events import Error
from genq_protocol.store import layout, records
from genq_worker.jobs.pending_events import PendingEvents
from genq_worker.jobs.transcript import Transcript
from genq_worker.settings import WorkerSettings

_REPORT_BYTES = 2**20  # A job that has more to say than this says the rest in later reports.
_STOPPED = ("cancelled", "timeout")  # RQ keeps no outcome for a job that ends in these ways.


class Claim(NamedTuple):
    """One entry of the claim script's reply. Times are milliseconds."""

    id: bytes
    queue: bytes
    data: bytes  # Empty if the request is large, and has to be fetched.
    base: int  # The seq before the log's first event.
    last_seq: int
    crashes: int
    age: int
    ran: int
    fingerprint: bytes
    is_suspect: int
    images: int
    expected_tokens: int

    @property
    def has_log(self) -> bool:
        return self.last_seq > self.base


class Report(NamedTuple):
    """One entry of the report script's call."""

    id: str
    execution: str
    role: str  # "trial", "next", "paused" or empty.
    first_seq: int
    events: list[str]
    ending: str  # A finish reason, "failed", "handed back" or "too long"; empty while the job goes on.
    needs: dict[str, int]  # With "too long".
    outcome: list[bytes]  # For RQ. Empty if it has been uploaded.


class Assignment:
    def __init__(self, claim: Claim, execution: str, settings: WorkerSettings, arrival: int | None = None) -> None:
        """`arrival` is the place in the engine's order that was kept for the job, if one was."""
        self.id = claim.id.decode()
        self.claim = claim
        self.execution = execution
        self.execution_id = f"{self.id}:{execution}"  # RQ's name for this claim of the job, and the engine's id for it.
        self.arrival = arrival
        self.model, self.priority = layout.parse_queue_name(claim.queue.decode())
        self.transcript = Transcript()
        self.is_log_loaded = not claim.has_log
        self.inherited_tokens = 0  # Those that earlier workers wrote.
        self.job: Prepared | None = None
        self.completion_tokens = 0
        self.cached_tokens: int | None = None
        self.deadline: float | None = None
        self.ending: Ending | None = None
        self.handing_back = False
        self.dismissed = False
        self._settings = settings
        self._claimed = time.monotonic()
        self._submitted = self._claimed - claim.age / 1000
        self._pending = PendingEvents()
        self._last_seq = claim.last_seq
        self._confirmed_seq = claim.last_seq
        self._unconfirmed: deque[list[str]] = deque()  # Groups of events. Each group must be logged whole.
        # How the job ends if no larger worker can go on with it. It is held back until Redis has said so.
        self._last_resort: Update | None = None
        self._stopped_early = False
        self._needs: dict[str, int] = {}
        self._large_ending: tuple[End, list[bytes]] | None = None  # See `finish_with`.

    @property
    def is_over(self) -> bool:
        """This worker will do no more of it."""
        return bool(self.ending or self._last_resort or self.handing_back or self.dismissed)

    @property
    def has_more_to_report(self) -> bool:
        return bool(self._unconfirmed or self.ending) and not self.awaits_upload

    @property
    def awaits_upload(self) -> bool:
        """It has finished with a result that is too large for a report."""
        has_result = isinstance(self.ending, str) and self.ending not in _STOPPED
        is_large = self.transcript.logprob_bytes > _REPORT_BYTES
        return has_result and is_large and not (self._large_ending or self.dismissed)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.job.prompt_tokens if self.job else 0,
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=self.completion_tokens,
        )

    def resume_from(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.inherited_tokens = self.completion_tokens = transcript.completion_tokens
        self.is_log_loaded = True

    def set_timeout(self, timeout: float | None) -> None:
        if timeout:
            self.deadline = self._claimed + timeout - self.claim.ran / 1000

    def start(self, job: Prepared, revision: str | None) -> None:
        self.job = job
        started = self._write(
            Started,
            worker=self._settings.name,
            attempt=self.claim.crashes + 1,
            sampling=job.sampling,
            prompt_tokens=job.prompt_tokens,
            revision=revision,
            prompt_time=job.prompt_time,
        )
        self._unconfirmed.append([started])

    def fail(self, failure: JobFailed) -> None:
        if isinstance(failure, TooLong):
            self._ask_for_larger_worker(failure.needs, Update(self.execution_id, ending=failure))
        else:
            self.ending = failure

    def stop(self, reason: FinishReason) -> None:
        self.end_here()
        self.ending = reason

    def absorb(self, update: Update) -> None:
        self.completion_tokens += len(update.token_ids)
        if update.ending:
            self.cached_tokens = update.cached_tokens
        if update.needs:  # The last token is left for the next worker, since it would flush text held back.
            self._ask_for_larger_worker(update.needs, update)
        else:
            self._take(update)

    def end_here(self) -> None:
        """No larger worker will go on with the job."""
        if update := self._last_resort:
            self._last_resort = None
            self._take(update)

    def report(self, role: str) -> Report:
        """The next events that are not yet confirmed, and how the job ends if they are its last."""
        self._write_pending()
        events: list[str] = []
        size = 0
        # A job's last events go with its end event. Without that, it would be resumed past its last token.
        groups = list(self._unconfirmed)[:-1] if self.awaits_upload else self._unconfirmed
        for group in groups:
            if size > _REPORT_BYTES:
                break
            events += group
            size += sum(map(len, group))
        is_whole = self._confirmed_seq + len(events) == self._last_seq and not self.awaits_upload
        ending = ""
        outcome: list[bytes] = []
        if self.ending and not self.is_log_loaded:  # Redis writes the end event, from the log.
            ending = "cancelled"
        elif self.ending and is_whole:
            end, ending, outcome = self._end(self.ending)
            events.append(end.model_dump_json(exclude_none=True))
        elif self._last_resort and is_whole:
            ending = "too long"
        elif self.handing_back:
            ending = "handed back"
        return Report(self.id, self.execution, role, self._confirmed_seq + 1, events, ending, self._needs, outcome)

    def confirm(self, report: Report) -> None:
        while self._confirmed_seq < report.first_seq + len(report.events) - 1:
            self._confirmed_seq += len(self._unconfirmed.popleft())

    def end_event(self) -> End:
        """It stays out of the transcript, since a cancel that got to Redis first replaces it."""
        fields = self._next() | self._pending.sampled | {"usage": self.usage}
        if isinstance(self.ending, JobFailed):
            return End(error=Error(code=self.ending.code, message=self.ending.message), **fields)
        if self.ending == "stop" and self._stopped_early:
            fields["stopped_early"] = True
        return End(finish_reason=self.ending, **fields)

    def success_fields(self, end: End) -> list[bytes]:
        return records.success_fields(self.transcript.result_json(end, self.model), self._settings.name)

    def finish_with(self, end: End, outcome: list[bytes]) -> None:
        """Ends the wait for an upload. `outcome` is what the last report must still carry."""
        self._large_ending = end, outcome

    def _take(self, update: Update) -> None:
        self._pending.absorb(update)
        self.ending = update.ending
        self._stopped_early = update.stopped_early
        if update.prompt_logprobs:  # One event for each step, so that none takes long to write or to read.
            self._write_pending()

    def _ask_for_larger_worker(self, needs: Size, last_resort: Update) -> None:
        """A job that a larger worker began is worth a wait: that worker may only be restarting."""
        room_here = (self.job.sampling.max_tokens or 0) if self.job else 0
        came_from_larger = self.transcript.most_tokens_offered > room_here
        patience = self._settings.wait_for_larger if came_from_larger else 0
        self._needs = needs._asdict() | {"patience": round(patience * 1000)}
        self._last_resort = last_resort

    def _end(self, ending: Ending) -> tuple[End, str, list[bytes]]:
        if isinstance(ending, JobFailed):
            outcome = [field.encode() for field in records.failure_fields(ending, self._settings.name)]
            return self.end_event(), "failed", outcome
        if ending in _STOPPED:
            return self.end_event(), ending, []
        if self._large_ending:
            end, outcome = self._large_ending
            return end, ending, outcome
        end = self.end_event()
        return end, ending, self.success_fields(end)

    def _write_pending(self) -> None:
        drafts = self._pending.take(self.job.prompt_tokens) if self.job else ()
        if group := [self._write(kind, **fields) for kind, fields in drafts]:
            self._unconfirmed.append(group)

    def _write(self, kind: type[Event], **fields: Any) -> str:
        event = kind(**self._next(), **fields)
        self.transcript.add(event)
        self._last_seq = event.seq
        return event.model_dump_json(exclude_none=True)

    def _next(self) -> dict[str, Any]:
        return {"seq": self._last_seq + 1, "elapsed": round(time.monotonic() - self._submitted, 3)}
