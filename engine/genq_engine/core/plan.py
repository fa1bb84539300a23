"""A step is a plan, an execution and a result. This is all that passes between the loop and an executor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from genq_engine.core.job import Job
from genq_engine.core.scheduler import Chunk
from genq_engine.core.sequence import Sequence
from genq_protocol import JobFailed, Logprob


@dataclass(slots=True)
class Segment:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    token_ids: list[int]  # Any draft comes last.
    start: int  # The position of the first.
    blocks: list[int]
    logit_rows: int  # This many of the last tokens need logits.


@dataclass(slots=True)
class PlanEntry:
    """One job's part in a step."""

    job: Job
    chunk: Chunk[Job]
    segments: list[Segment]
    computed: int  # How many tokens of the job's own sequence are in the KV cache once the chunk has run.
    draws: bool  # Whether the step draws a token for the job.
    row: int  # The row of logits that predicts that token. Under guidance, the negative prompt's row is the next.
    scored_ids: list[int]  # Prompt tokens that need log-probabilities. The rows just before `row` predict them.
    draft: list[int]  # Guesses at the job's next tokens. Each has a row after `row`.
    accepted: int = 0  # How many of the guesses have proved right so far.
    is_written: bool = False  # Whether overlap has already told the scheduler that the chunk is in the KV cache.

    @classmethod
    def of(cls, chunk: Chunk[Job], draft: list[int], first_row: int) -> Self:
        job = chunk.job
        computed = job.sequence.computed + chunk.lengths[0]
        scored_ids = job.sequence.scored_by(chunk.lengths[0])
        segments = []
        scored_rows = len(scored_ids)
        for sequence, length in zip(job.sequences, chunk.lengths, strict=True):
            if length:
                start = sequence.computed
                token_ids = sequence.token_ids[start : start + length] + draft
                logit_rows = scored_rows + chunk.samples + len(draft)
                segments.append(Segment(sequence, token_ids, start, sequence.blocks, logit_rows))
            scored_rows = 0  # A negative prompt is never scored.
        draws = chunk.samples and job.max_tokens > 0
        return cls(job, chunk, segments, computed, draws, first_row + len(scored_ids), scored_ids, draft)


class Plan(NamedTuple):
    """What one forward pass computes. Its segments stay valid if a job is cancelled while the pass runs."""

    entries: list[PlanEntry]
    logit_rows: int

    @classmethod
    def of(cls, chunks: list[Chunk[Job]], drafts: Mapping[Job, list[int]]) -> Self:
        entries = []
        logit_rows = 0
        for chunk in chunks:
            entry = PlanEntry.of(chunk, drafts.get(chunk.job, []), logit_rows)
            entries.append(entry)
            for segment in entry.segments:
                logit_rows += segment.logit_rows
        return cls(entries, logit_rows)


@dataclass(slots=True)
class ResultEntry:
    """What came of one entry of a plan."""

    planned: PlanEntry
    token_id: int | None = None
    probability: float = 1.0  # The token's, among those that the sampler's filters left.
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    failure: JobFailed | None = None  # Why no token could be drawn.
    met_nan: bool = False


StepResult = list[ResultEntry]


class Executor(Protocol):
    """Turns a plan into a result. `forward` and `sample` give the device its work, and `collect` waits for it.

    Each `sample` is collected before the next. With overlap, the next step's `forward` comes between the two.
    """

    def forward(self, plan: Plan) -> Any:
        """Start the forward pass and return its logits, which the loop only passes on to `sample`.

        Where a job `awaits_token`, the token that is being drawn for it replaces the placeholder in its segments.
        """

    def sample(self, logits: Any, entries: list[PlanEntry]) -> StepResult:
        """Start drawing these entries' tokens. The result has its failures at once, and the rest after `collect`."""

    def collect(self, result: StepResult) -> None:
        """Wait for the device, and complete the result that `sample` last returned."""
