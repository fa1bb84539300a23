"""All that a worker knows of an engine. Only plain data crosses it, so an engine could be in another process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

from genq_protocol import FailedCall, FinishReason, JobFailed, Logprob, Priority, Request, Sampling, ToolCall

Ending = FinishReason | JobFailed


class Size(NamedTuple):
    """In tokens. A guided job has two sequences: the longer must fit the context, and both must fit the cache."""

    context: int
    cache: int


class TooLong(JobFailed):
    """The job needs an engine of at least the size `needs`."""

    def __init__(self, message: str, needs: Size) -> None:
        super().__init__("prompt_too_long", message)
        self.needs = needs


class EngineInfo(NamedTuple):
    """What stays the same for an engine's whole life."""

    revision: str | None  # The model's commit on the hub; None for a folder.
    fingerprint: str  # Equal for two engines if one may continue the other's text.
    device: str
    dtype: str
    max_jobs: int
    size: Size


class Stats(NamedTuple):
    jobs: int  # Running and waiting.
    cache_use: float  # The share of KV blocks that running jobs hold. Blocks kept only for reuse count as free.
    preemptions: int
    drafted_tokens: int = 0  # The guesses that steps have verified, from prompt lookup or a draft model.
    accepted_tokens: int = 0  # Those that were right.


class Room(NamedTuple):
    """What more could start now, at some priority. Less urgent work counts as room, because it can be preempted."""

    jobs: int
    cache_tokens: int
    prefill_tokens: int

    @property
    def is_open(self) -> bool:
        return self.jobs > 0 and self.prefill_tokens > 0


class Progress(NamedTuple):
    """What a job has already given out, for another engine to go on from."""

    token_ids: Sequence[int] = ()
    mirostat_mu: float | None = None
    prompt_logprobs: int = 0  # How many entries.
    prompt_time: datetime | None = None
    prompt_tokens: int | None = None  # As the last engine counted them.


class Prepared(NamedTuple):
    """A job that is ready to be added."""

    id: str
    sampling: Sampling  # With every default filled in.
    prompt_tokens: int
    prompt_time: datetime  # The date and time that the chat template was given.


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Piece = Text | ToolCall | FailedCall


def answer_in(pieces: list[Piece]) -> str:
    """The text of a failed call is part of the answer."""
    texts = (piece for piece in pieces if isinstance(piece, Text | FailedCall))
    return "".join(piece.text for piece in texts if isinstance(piece, FailedCall) or piece.kind == "content")


@dataclass(slots=True)
class Update:
    """What one step did for one job. Nothing follows an update that has an `ending`."""

    job_id: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    mirostat_mu: float | None = None
    pieces: list[Piece] = field(default_factory=list)
    prefilled: int | None = None  # Prompt tokens done, when the step advanced the prompt.
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    ending: Ending | None = None
    # These fields are set only with an ending.
    cached_tokens: int | None = None  # None if the job never got as far as the prefix cache.
    stopped_early: bool = False  # A stop string or token ended it before its answer fitted its constraint.
    needs: Size | None = None  # If it ran out of room in this engine, the size of one in which it could go on.

    @property
    def text(self) -> str:
        """The part of `pieces` that belongs to the answer."""
        return answer_in(self.pieces)


class Backend(Protocol):
    """One thread calls `step`. Any thread may call the rest, and only `prepare` takes long.

    The caller chooses each job's id. A worker gives the id of its execution, so that a job which it loses and claims
    again is a new job to the engine.
    """

    @property
    def info(self) -> EngineInfo: ...

    @property
    def busy(self) -> bool:
        """Whether a step would have work to do."""

    @property
    def has_milestone(self) -> bool:
        """Whether a waiting update has an ending or a prompt's progress. A first token comes with the latter."""

    def stats(self) -> Stats: ...

    def room(self, priority: Priority, arrival: int | None = None) -> Room: ...

    def prepare(
        self, job_id: str, request: Request, progress: Progress | None = None, abandoned: Callable[[], bool] = ...
    ) -> Prepared:
        """Tokenise and check a request, compile its grammar and encode its images, or raise `JobFailed`.

        That can take seconds, while other jobs go on. It gives up early if `abandoned()` becomes true.
        The engine keeps the job until it is added or cancelled, or until its id is prepared again.
        """

    def keep_place(self) -> int:
        """An `arrival` for a job that will be added later. It then goes before every job added from now on."""

    def add(self, prepared: Prepared, arrival: int | None = None) -> None:
        """Raises `ValueError` if the id is running, or if `prepared` is not the job that the engine keeps for it."""

    def step(self) -> None: ...

    def take_updates(self) -> list[Update]: ...

    def cancel(self, job_id: str, reason: FinishReason = "cancelled") -> bool:
        """End a job now, even in the middle of a step. False if it had already ended, or was never added."""

    def run_only(self, job_id: str | None) -> None:
        """Pause every job but this one, which is yet to be added. With None, they all go on."""

    def is_device_error(self, error: BaseException) -> bool:
        """Whether an error from `step` or `prepare` means that the engine cannot go on, through no job's fault."""
