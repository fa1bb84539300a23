"""Parses an entry of a log in slices. One event can hold the scores of thousands of tokens, in megabytes of JSON."""

import re
from contextlib import suppress

from pydantic import TypeAdapter
from pydantic_core import from_json

from genq.pacing import SLICE_BYTES, wait_for_next_slice
from genq_protocol import JobFailed, Logprob, Prefill
from genq_protocol.events import LogEntry, Sampled, parse_event

# Neither can match inside a string, where every quote follows a backslash.
_SCORES_BEGIN = re.compile(rb'"logprobs": ?\[')
_BETWEEN_SCORES = re.compile(rb'\]\}(, ?)\{"id":')

_SCORES = TypeAdapter(list[Logprob])


async def parse_gently(entry: bytes) -> LogEntry:
    """Returns the same as `parse_event`, but lets other tasks run while it parses a large entry."""
    if len(entry) > SLICE_BYTES:
        # An entry that cannot be cut up is damaged, or is laid out in another way. Parsing it whole tells which.
        with suppress(ValueError, JobFailed):
            return await _parse_in_slices(entry)
    return parse_event(entry)


async def _parse_in_slices(entry: bytes) -> LogEntry:
    await wait_for_next_slice()
    opening = _SCORES_BEGIN.search(entry)
    if not opening:
        return parse_event(entry)
    head = entry[: opening.end()]
    from_json(head + b"]}")  # Raises unless these are the event's own scores, and not part of another field.
    scores: list[Logprob] = []
    start = opening.end()
    while gap := _BETWEEN_SCORES.search(entry, start + SLICE_BYTES):
        scores += _SCORES.validate_json(b"[%b]" % entry[start : gap.start(1)])
        start = gap.end(1)
        await wait_for_next_slice()
    event = parse_event(head + entry[start:])  # It has the last of the scores.
    if isinstance(event, Prefill | Sampled) and event.logprobs:
        event.logprobs[:0] = scores
    return event
