"""Turns the engine's updates into the events of a job's log, and keeps each event until Redis has stored it."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from genq_engine.interface import Piece, Text, Update
from genq_protocol import Content, End, Event, FailedCall, Logprob, Prefill, Reasoning, ToolCalled
from genq_worker.jobs.transcript import Transcript

# Tokens that give no text wait for the next text. The wait is limited, or a long tool call would look like a stall.
_MOST_SILENT_TOKENS = 32

_EventParts = tuple[type[Event], dict[str, Any]]


class EventWriter:
    def __init__(self, last_seq: int, submitted: float) -> None:
        """`submitted` is the time at which the job was submitted, on the monotonic clock."""
        self.transcript = Transcript()
        self.confirmed_seq = last_seq  # The last event that Redis has stored.
        self.last_seq = last_seq  # The last event that has been written.
        self.unconfirmed: deque[list[str]] = deque()  # Groups of events. Each group must be logged whole.
        self._submitted = submitted
        self._pending = _PendingOutput()

    def add_update(self, update: Update) -> None:
        self._pending.add(update)

    def write(self, kind: type[Event], **fields: Any) -> None:
        self.unconfirmed.append([self._make(kind, fields)])

    def flush(self, prompt_tokens: int) -> None:
        """Write events for the updates that have been added since the last flush."""
        if group := [self._make(kind, fields) for kind, fields in self._pending.take(prompt_tokens)]:
            self.unconfirmed.append(group)

    def make_end(self, **fields: Any) -> End:
        """The event stays out of the transcript, because a cancel that reached Redis first would replace it."""
        return End(**self._next_position(), **self._pending.sampled, **fields)

    def confirm(self, seq: int) -> None:
        """Forget the events up to `seq`, which Redis has stored."""
        while self.confirmed_seq < seq:
            self.confirmed_seq += len(self.unconfirmed.popleft())

    def _make(self, kind: type[Event], fields: dict[str, Any]) -> str:
        event = kind(**self._next_position(), **fields)
        self.transcript.add(event)
        self.last_seq = event.seq
        return event.model_dump_json(exclude_none=True)

    def _next_position(self) -> dict[str, Any]:
        return {"seq": self.last_seq + 1, "elapsed": round(time.monotonic() - self._submitted, 3)}


class _PendingOutput:
    """Output that is not yet in an event. The steps that end while a report is in flight are merged here."""

    def __init__(self) -> None:
        self._prefilled: int | None = None
        self._prompt_logprobs: list[Logprob] = []
        self._pieces: list[Piece] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._mirostat_mu: float | None = None

    def add(self, update: Update) -> None:
        self._prefilled = update.prefilled or self._prefilled
        self._prompt_logprobs += update.prompt_logprobs
        self._token_ids += update.token_ids
        self._logprobs += update.logprobs
        if update.token_ids:
            self._mirostat_mu = update.mirostat_mu
        for piece in update.pieces:
            last = self._pieces[-1] if self._pieces else None
            if isinstance(piece, Text) and isinstance(last, Text) and piece.kind == last.kind:
                self._pieces[-1] = Text(piece.kind, last.text + piece.text)
            else:
                self._pieces.append(piece)

    def take(self, prompt_tokens: int) -> Iterator[_EventParts]:
        """The events must be logged together. The first one carries the tokens for the text of them all."""
        if self._prefilled:
            yield Prefill, {"done": self._prefilled, "total": prompt_tokens, "logprobs": self._prompt_logprobs or None}
            self._prefilled, self._prompt_logprobs = None, []
        pieces, self._pieces = self._pieces, []
        if not pieces and len(self._token_ids) >= _MOST_SILENT_TOKENS:
            pieces = [Text("content", "")]
        for kind, fields in map(_event_for, pieces):
            yield kind, fields | self.sampled
            self._token_ids, self._logprobs, self._mirostat_mu = [], [], None

    @property
    def sampled(self) -> dict[str, Any]:
        """The fields for the tokens that no event has carried yet."""
        return {"token_ids": self._token_ids, "logprobs": self._logprobs or None, "mirostat_mu": self._mirostat_mu}


def _event_for(piece: Piece) -> _EventParts:
    if isinstance(piece, Text):
        return Reasoning if piece.kind == "reasoning" else Content, {"text": piece.text}
    if isinstance(piece, FailedCall):
        return Content, {"text": piece.text, "failed_call": piece.reason}
    return ToolCalled, {"tool_call": piece}
