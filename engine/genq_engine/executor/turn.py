"""What passes between the engine and the runner in a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from genq_engine.core.job import Job
from genq_engine.core.scheduler import Chunk
from genq_engine.kernels.batch import Batch
from genq_engine.kernels.transfer import Download
from genq_engine.sampling.sampler import Drawn
from genq_protocol import JobFailed, Logprob


@dataclass(slots=True)
class Turn:
    """One job's part in a step: which rows of the logits are its own, and what came of them."""

    chunk: Chunk[Job]
    computed: int  # How much of its sequence is, once the chunk has run.
    first_row: int
    scored_ids: list[int]  # The prompt tokens that its first rows predict.
    draft: list[int]  # Guesses at its next tokens. Each has a row, after the one that predicts it.
    followed: int = 0  # How many of them have been drawn.
    drawn: Drawn | None = None
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    failure: JobFailed | None = None
    met_nan: bool = False
    is_written: bool = False  # The scheduler was told so while the step was still in flight.

    @property
    def job(self) -> Job:
        return self.chunk.job

    @property
    def draws(self) -> bool:
        return self.chunk.samples and self.job.max_tokens > 0

    @property
    def can_be_assumed(self) -> bool:
        """Whether the next step can be planned without its outcome: all that is unknown is one token's id."""
        return not (self.draft or self.scored_ids or self.failure) and self.draws == self.chunk.samples

    @property
    def row(self) -> int:
        """The row that predicts its next token. Under guidance, the negative prompt's follows."""
        return self.first_row + len(self.scored_ids) + self.followed

    def following(self) -> "Turn | None":
        """Once its token is recorded: the turn for the next, if that was guessed and so has logits already."""
        if self.drawn and self.draft[self.followed : self.followed + 1] == [self.drawn.token_id]:
            return Turn(self.chunk, self.computed, self.first_row, [], self.draft, self.followed + 1)
        if self.draft:
            self.job.drafter.learn(len(self.draft), self.followed)
        return None


class Work(NamedTuple):
    """The batch is a copy, so jobs may be cancelled and their blocks freed while it runs."""

    batch: Batch
    turns: list[Turn]


class Choice(NamedTuple):
    """Tokens that the device has been told to draw, and may not have yet."""

    turns: list[Turn]
    drawing: list[Turn]  # Those that have a row of `drawn`.
    drawn: Tensor | None
    download: Download  # Of `drawn`, and then the log-probabilities of the jobs that want them.
