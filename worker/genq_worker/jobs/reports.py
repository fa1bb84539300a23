"""Builds what one call to report.lua says about one job: its next events, and how it ends."""

from typing import NamedTuple

from genq_engine.interface import Ending
from genq_protocol import End, JobFailed
from genq_protocol.store import records
from genq_worker.jobs.assignment import Assignment

REPORT_BYTES = 2**20  # A job's events beyond this size go in later reports, and a larger result is uploaded.
_STOPPED = ("cancelled", "timeout")  # RQ keeps no outcome for a job that ends in these ways.


class Report(NamedTuple):
    """One entry of the report script's call."""

    id: str
    execution: str
    role: str  # Its part in a quarantine, or empty.
    first_seq: int
    events: list[str]
    ending: str  # A finish reason, "failed", "handed back" or "too long"; empty while the job goes on.
    needs: dict[str, int]  # With "too long".
    outcome: list[bytes]  # For RQ. Empty if it has been uploaded.

    @property
    def last_seq(self) -> int:
        return self.first_seq + len(self.events) - 1


def next_report(assignment: Assignment, role: str) -> Report:
    assignment.flush_events()
    log, is_uploading = assignment.events, awaits_upload(assignment)
    # A job's last events go with its end event. Otherwise it could be resumed past its last token.
    groups = list(log.unconfirmed)[:-1] if is_uploading else log.unconfirmed
    events: list[str] = []
    size = 0
    for group in groups:
        if size > REPORT_BYTES:
            break
        events += group
        size += sum(map(len, group))
    has_every_event = log.confirmed_seq + len(events) == log.last_seq and not is_uploading

    ending = ""
    needs: dict[str, int] = {}
    outcome: list[bytes] = []
    if assignment.ending and not assignment.is_log_loaded:  # Redis writes the end event, from the log.
        ending = "cancelled"
    elif assignment.ending and has_every_event:
        end, ending, outcome = _ending_of(assignment, assignment.ending)
        events.append(end.model_dump_json(exclude_none=True))
    elif assignment.outgrown and has_every_event:
        ending = "too long"
        needs = assignment.outgrown.needs._asdict() | {"patience": _wait_for_larger_ms(assignment)}
    elif assignment.handing_back:
        ending = "handed back"
    return Report(assignment.id, assignment.execution, role, log.confirmed_seq + 1, events, ending, needs, outcome)


def has_more_to_report(assignment: Assignment) -> bool:
    return bool(assignment.events.unconfirmed or assignment.ending) and not awaits_upload(assignment)


def awaits_upload(assignment: Assignment) -> bool:
    """Whether the job has finished with a result that is too large for a report, and is not yet uploaded."""
    has_result = isinstance(assignment.ending, str) and assignment.ending not in _STOPPED
    if not has_result or assignment.uploaded or assignment.dismissed:
        return False
    return assignment.transcript.logprob_bytes > REPORT_BYTES


def success_fields(assignment: Assignment, end: End) -> list[bytes]:
    return records.success_fields(assignment.transcript.result_json(end, assignment.model), assignment.settings.name)


def _ending_of(assignment: Assignment, ending: Ending) -> tuple[End, str, list[bytes]]:
    """The end event, the ending's name in a report, and the outcome for RQ."""
    if isinstance(ending, JobFailed):
        outcome = [field.encode() for field in records.failure_fields(ending, assignment.settings.name)]
        return assignment.end_event(), "failed", outcome
    if ending in _STOPPED:
        return assignment.end_event(), ending, []
    if uploaded := assignment.uploaded:
        return uploaded.end, ending, uploaded.outcome
    end = assignment.end_event()
    return end, ending, success_fields(assignment, end)


def _wait_for_larger_ms(assignment: Assignment) -> int:
    """Only a job that a larger worker began waits when none is live, since that worker may just be restarting."""
    max_tokens_here = assignment.prepared.sampling.max_tokens if assignment.prepared else None
    came_from_larger = assignment.transcript.most_tokens_offered > (max_tokens_here or 0)
    return round(assignment.settings.wait_for_larger * 1000) if came_from_larger else 0
