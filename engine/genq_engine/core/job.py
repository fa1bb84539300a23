"""One generation in progress, and how it fills in its updates."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from genq_engine.core.scheduler import Schedulable
from genq_engine.core.speculation.prompt_lookup import Drafter
from genq_engine.interface import Ending, Piece, Size, Update, answer_in
from genq_protocol import JobFailed, Logprob, Sampling, Usage

if TYPE_CHECKING:  # A job is given these ready made, so the loop runs without the libraries behind them.
    from genq_engine.constraints.constraint import Constraint
    from genq_engine.frontend.text.output import OutputProcessor
    from genq_engine.sampling.chain import Chain, Row
    from genq_engine.vision.encoder import EncodedImage

_PLACEHOLDER_ID = 0


@dataclass(eq=False, kw_only=True)
class Job(Schedulable):
    id: str
    sampling: Sampling  # With every default filled in.
    prompt_tokens: int
    max_tokens: int
    needs_to_go_on: Size | None  # The engine size for one more token, if this engine's size set `max_tokens`.
    prompt_time: datetime  # The date and time that the chat template is given. It is the same on every worker.
    stop_ids: frozenset[int]
    chain: Chain
    constraint: Constraint | None
    output: OutputProcessor
    drafter: Drafter
    images: dict[bytes, EncodedImage]  # By digest.
    unsent_logprobs: list[Logprob]  # The entry for the prompt's first token, which waits here for the first update.
    prefilled: int = 0  # The most prompt tokens that were ever computed. Preemption does not lower it.
    isolated: bool = False  # It met a NaN, and is being recomputed outside the prefix cache.
    awaits_token: bool = False  # Its sequences end in a placeholder for a token that the device is still drawing.
    stopped_early: bool = False  # A stop string or stop token ended it before its answer fitted its constraint.
    constrained_pieces: list[Piece] = field(default_factory=list)  # All of its output, if it has a constraint.

    @property
    def completion_tokens(self) -> int:
        return len(self.sequence.token_ids) - self.prompt_tokens - self.awaits_token

    @property
    def awaits_last_token(self) -> bool:
        return self.awaits_token and self.completion_tokens + 1 == self.max_tokens

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=min(self.cached_tokens or 0, self.prompt_tokens),
            completion_tokens=self.completion_tokens,
        )

    def next_row(self) -> Row:
        """What the sampler needs for the next token. Raises `JobFailed` if there can be none."""
        return self.chain.next_row(self.constraint.allowed() if self.constraint else None)

    def await_token(self) -> None:
        self.awaits_token = True
        for sequence in self.sequences:
            sequence.token_ids.append(_PLACEHOLDER_ID)

    def stop_awaiting(self) -> None:
        if self.awaits_token:
            for sequence in self.sequences:
                sequence.token_ids.pop()
            self.awaits_token = False

    def note_prefill(self, update: Update, computed: int, logprobs: list[Logprob]) -> None:
        if self.prefilled < computed <= self.prompt_tokens:
            update.prefilled = self.prefilled = computed
            update.prompt_logprobs = self.unsent_logprobs + logprobs
            self.unsent_logprobs = []
            self.sequence.unscored = self.sequence.unscored[len(logprobs) :]

    def note_draw(self, update: Update, token_id: int, probability: float, logprob: Logprob | None) -> Ending | None:
        self.chain.adapt(probability)
        update.token_ids = [token_id]
        update.mirostat_mu = self.chain.mu
        update.logprobs = [logprob] if logprob else []
        update.pieces, ending = self.append(token_id)
        return ending

    def note_ending(self, update: Update, ending: Ending) -> None:
        held_back, update.ending = self._finish(ending)
        update.pieces += held_back
        update.stopped_early = self.stopped_early
        if self.cached_tokens is not None:
            update.cached_tokens = min(self.cached_tokens, self.prompt_tokens)
        wrote_last_allowed_token = update.token_ids and self.completion_tokens == self.max_tokens
        if wrote_last_allowed_token and not isinstance(ending, JobFailed):
            update.needs = self.needs_to_go_on

    def append(self, token_id: int) -> tuple[list[Piece], Ending | None]:
        """Take a sampled token. Return the pieces that it releases, and the ending if it is the last."""
        for sequence in self.sequences:
            sequence.token_ids.append(token_id)
        if token_id in self.stop_ids:
            self.output.end_at(token_id)
            return [], "length" if self.chain.forces_end else "stop"  # A forced EOS cuts the text short too.
        self.chain.push(token_id)
        try:
            role = self.constraint.take(token_id) if self.constraint else "marked"
        except JobFailed as failure:
            return [], failure
        written = self.completion_tokens
        pieces = self.output.push(token_id, may_stop=written > self.sampling.min_tokens, role=role)
        if self.constraint:
            self.constrained_pieces += pieces
        if self.output.stopped or (self.constraint and self.constraint.is_complete):
            return pieces, "stop"
        return pieces, "length" if written >= self.max_tokens else None

    def _finish(self, ending: Ending) -> tuple[list[Piece], Ending]:
        """Release the text that was held back, which may turn out to hold a stop string or a tool call."""
        pieces = self.output.finish(is_whole=ending == "stop")
        if ending == "length" and self.output.stopped:
            ending = "stop"
        if ending == "stop" and self.output.has_called:
            ending = "tool_calls"
        if ending == "stop" and self.constraint and self._met_a_stop:
            self.stopped_early = not self.constraint.is_met_by(answer_in(self.constrained_pieces + pieces))
        return pieces, ending

    @property
    def _met_a_stop(self) -> bool:
        return self.output.stopped or self.sequence.token_ids[-1] in self.sampling.stop_token_ids
