"""A job that this worker has claimed: what the engine makes of it, turned into events for its log."""

import time
from typing import Any, NamedTuple

from genq_engine import Job, Progress, Update
from genq_engine.job import Ending
from genq_protocol import End, Event, JobFailed, Prefill, Result, Sampling, Started, Usage
from genq_protocol.events import Error, Sampled, parse_event
from genq_protocol.result import last_start, logprobs_in, sampled_ids
from genq_protocol.store import layout, records
from genq_worker.unsent import Unsent


class Claim(NamedTuple):
    """One entry of the claim script's reply. Times are milliseconds."""

    id: bytes
    queue: bytes
    data: bytes
    base: int
    crashes: int
    age: int
    ran: int
    fingerprint: bytes
    is_suspect: int
    images: int
    log: list[bytes]


class Report(NamedTuple):
    """One entry of the report script's call."""

    id: str
    execution: str
    role: str  # "trial", "paused" or empty.
    first_seq: int
    events: list[str]
    ending: str  # A finish reason, "failed" or "handed back"; empty while the job goes on.
    outcome: list[str]


class Assignment:
    def __init__(self, claim: Claim, execution: str, worker: str) -> None:
        self.id = claim.id.decode()
        self.claim = claim
        self.execution = execution
        self.model, self.priority = layout.parse_queue_name(claim.queue.decode())
        self.job: Job | None = None
        self.deadline: float | None = None
        self.ending: Ending | None = None
        self.handing_back = False
        self.dismissed = False
        try:
            self.log = [parse_event(entry) for entry in claim.log]
        except JobFailed as failure:
            self.log, self.ending = [], failure
        self._base = claim.base + len(claim.log) - len(self.log)  # Unreadable entries still count in seq.
        self._worker = worker
        self._submitted = time.monotonic() - claim.age / 1000
        self._stored = len(self.log)  # Events that Redis has confirmed.
        self._claimed = time.monotonic()
        self._unsent = Unsent()

    @property
    def is_over(self) -> bool:
        """This worker will do no more of it."""
        return bool(self.ending or self.handing_back or self.dismissed)

    @property
    def progress(self) -> Progress:
        states = [event.mirostat_mu for event in self.log if isinstance(event, Sampled) and event.token_ids]
        started = last_start(self.log)
        return Progress(
            sampled_ids(self.log),
            states[-1] if states else None,
            len(logprobs_in(self.log, Prefill)),
            started.prompt_time if started else None,
        )

    @property
    def has_output(self) -> bool:
        progress = self.progress
        return bool(progress.token_ids or progress.prompt_logprobs)

    @property
    def usage(self) -> Usage:
        return self.job.usage if self.job else Usage(completion_tokens=len(sampled_ids(self.log)))

    def set_timeout(self, timeout: float | None) -> None:
        if timeout:
            self.deadline = self._claimed + timeout - self.claim.ran / 1000

    def start(self, job: Job, revision: str | None) -> None:
        self.job = job
        self._add(
            Started,
            worker=self._worker,
            attempt=self.claim.crashes + 1,
            sampling=job.sampling,
            prompt_tokens=job.prompt_tokens,
            revision=revision,
            prompt_time=job.prompt_time,
        )

    def absorb(self, update: Update) -> None:
        self._unsent.absorb(update)
        self.ending = update.ending

    def report(self, role: str) -> Report:
        """Every event that is not yet confirmed, and how the job ends."""
        for kind, fields in self._unsent.take(self.job.prompt_tokens) if self.job else ():
            self._add(kind, **fields)
        events, ending = self.log[self._stored :], "handed back" if self.handing_back else ""
        outcome: list[str] = []
        if self.ending:
            end, ending, outcome = self._end(self.ending)
            events.append(end)
        entries = [event.model_dump_json(exclude_none=True) for event in events]
        return Report(self.id, self.execution, role, self._base + self._stored + 1, entries, ending, outcome)

    def confirm(self, report: Report) -> None:
        self._stored += len(report.events)

    def _end(self, ending: Ending) -> tuple[End, str, list[str]]:
        """The end event stays out of `log`, since a cancel that got to Redis first replaces it."""
        fields = self._next() | self._unsent.sampled | {"usage": self.usage}
        if isinstance(ending, JobFailed):
            end = End(error=Error(code=ending.code, message=ending.message), **fields)
            return end, "failed", records.outcome_fields(ending, self._worker)
        end = End(finish_reason=ending, **fields)
        if ending in ("cancelled", "timeout"):  # RQ keeps no outcome for these.
            return end, ending, []
        result = Result.from_log([*self.log, end], self.model, Sampling())
        return end, ending, records.outcome_fields(result, self._worker)

    def _add(self, kind: type[Event], **fields: Any) -> None:
        self.log.append(kind(**self._next(), **fields))

    def _next(self) -> dict[str, Any]:
        elapsed = round(time.monotonic() - self._submitted, 3)
        return {"seq": self._base + len(self.log) + 1, "elapsed": elapsed}
