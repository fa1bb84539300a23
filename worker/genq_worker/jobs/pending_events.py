"""Progress that has not yet been made into events. Steps that end while a report is in flight merge here."""

from collections.abc import Iterator
from typing import Any

from genq_engine.interface import Piece, Text, Update
from genq_protocol import Content, Event, FailedCall, Logprob, Prefill, Reasoning, ToolCalled

# Tokens that give no text wait for some. Not for long, or a long tool call would look like a stalled job.
_MOST_SILENT_TOKENS = 32

Draft = tuple[type[Event], dict[str, Any]]


class PendingEvents:
    def __init__(self) -> None:
        self._prefilled: int | None = None
        self._prompt_logprobs: list[Logprob] = []
        self._pieces: list[Piece] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._mirostat_mu: float | None = None

    def absorb(self, update: Update) -> None:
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

    def take(self, prompt_tokens: int) -> Iterator[Draft]:
        """They must be logged together: replaying the first one's tokens releases the text of them all."""
        if self._prefilled:
            yield Prefill, {"done": self._prefilled, "total": prompt_tokens, "logprobs": self._prompt_logprobs or None}
            self._prefilled, self._prompt_logprobs = None, []
        pieces, self._pieces = self._pieces, []
        if not pieces and len(self._token_ids) >= _MOST_SILENT_TOKENS:
            pieces = [Text("content", "")]
        for kind, fields in map(_draft, pieces):
            yield kind, fields | self.sampled
            self._token_ids, self._logprobs, self._mirostat_mu = [], [], None

    @property
    def sampled(self) -> dict[str, Any]:
        """The fields for the tokens that no event has carried yet."""
        return {"token_ids": self._token_ids, "logprobs": self._logprobs or None, "mirostat_mu": self._mirostat_mu}


def _draft(piece: Piece) -> Draft:
    if isinstance(piece, Text):
        return Reasoning if piece.kind == "reasoning" else Content, {"text": piece.text}
    if isinstance(piece, FailedCall):
        return Content, {"text": piece.text, "failed_call": piece.reason}
    return ToolCalled, {"tool_call": piece}
