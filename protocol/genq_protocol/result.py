"""What a job leaves behind."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from genq_protocol.errors import JobFailed
from genq_protocol.events import (
    Content,
    End,
    FinishReason,
    LogEntry,
    Prefill,
    Reasoning,
    Sampled,
    Started,
    ToolCalled,
    Usage,
    UsedSampling,
)
from genq_protocol.logprobs import Logprob
from genq_protocol.sampling import Sampling
from genq_protocol.schema import Output
from genq_protocol.tools import FailedCall, ToolCall

Model = TypeVar("Model", bound=BaseModel)


class Timings(Output):
    """Seconds. `queue` and `first_token` count from the submit; None means the job never got that far."""

    queue: float | None = None
    first_token: float | None = None
    prefill: float | None = None
    decode: float | None = None


class Result(Output):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    failed_tool_calls: list[FailedCall]  # Their text is in `text` too.
    token_ids: list[int]
    logprobs: list[Logprob] | None
    prompt_logprobs: list[Logprob] | None
    finish_reason: FinishReason | str  # A newer worker may have more reasons.
    stopped_early: bool = False  # A stop string or token ended the answer before it fit its constraint.
    usage: Usage
    timings: Timings
    sampling: UsedSampling
    model: str
    revision: str | None
    attempts: int
    worker: str | None

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a chat message, ready to append to `messages`."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": [call.model_dump() for call in self.tool_calls]}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}

    def parse(self, model: type[Model]) -> Model:
        """The answer as a pydantic model. Raises `ValueError` unless it is complete and valid."""
        if self.finish_reason != "stop":
            raise ValueError(f"There is no complete answer to parse: finish_reason is {self.finish_reason!r}.")
        if self.stopped_early:
            raise ValueError("There is no complete answer to parse: a stop string or token cut it short.")
        return model.model_validate_json(self.text)

    @staticmethod
    def from_log(log: Sequence[LogEntry], model: str, asked: Sampling) -> "Result":
        """Sum up the whole log of an ended job. Raises `JobFailed` if that is how it ended."""
        builder = ResultBuilder()
        for event in log:
            builder.add(event)
        return builder.build(model, asked)


class ResultBuilder:
    """Sums up a log one event at a time, so that a long log need not be held, or gone through, all at once."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._tool_calls: list[ToolCall] = []
        self._failed_calls: list[FailedCall] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._last_start: Started | None = None
        self._end: End | None = None
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def add(self, event: LogEntry) -> None:
        if isinstance(event, Sampled):
            self._add_sampled(event)
        elif isinstance(event, Prefill):
            self._prompt_logprobs += event.logprobs or ()
        elif isinstance(event, Started):
            self._last_start = event
            if self._started_at is None:
                self._started_at = event.elapsed

    def build(self, model: str, asked: Sampling) -> Result:
        """`asked` stands in for the settings of a job that never started. Raises `JobFailed` if the job failed."""
        end, started = self._end, self._last_start
        if not end:
            raise end_is_lost()
        raise_if_failed(end)
        assert end.finish_reason
        sampling = started.sampling if started else asked
        return Result(
            text="".join(self._texts),
            reasoning="".join(self._thoughts),
            tool_calls=self._tool_calls,
            failed_tool_calls=self._failed_calls,
            token_ids=self._token_ids,
            logprobs=self._logprobs or (None if sampling.logprobs is None else []),
            prompt_logprobs=self._prompt_logprobs or (None if sampling.prompt_logprobs is None else []),
            finish_reason=end.finish_reason,
            stopped_early=bool(end.stopped_early),
            usage=end.usage,
            timings=self._timings(end),
            sampling=sampling,
            model=model,
            revision=started.revision if started else None,
            attempts=started.attempt if started else 0,
            worker=started.worker if started else None,
        )

    def _add_sampled(self, event: Sampled) -> None:
        if event.token_ids and self._first_token_at is None:
            self._first_token_at = event.elapsed
        self._token_ids += event.token_ids
        self._logprobs += event.logprobs or ()
        if isinstance(event, Content):
            self._texts.append(event.text)
            if event.failed_call:
                self._failed_calls.append(FailedCall(text=event.text, reason=event.failed_call))
        elif isinstance(event, Reasoning):
            self._thoughts.append(event.text)
        elif isinstance(event, ToolCalled):
            self._tool_calls.append(event.tool_call)
        elif isinstance(event, End):
            self._end = event

    def _timings(self, end: End) -> Timings:
        queue, first_token = self._started_at, self._first_token_at
        if queue is None or first_token is None:
            return Timings(queue=queue)
        return Timings(
            queue=queue,
            first_token=first_token,
            prefill=round(first_token - queue, 3),
            decode=round(end.elapsed - first_token, 3),
        )


def end_is_lost() -> JobFailed:
    return JobFailed("log_lost", "The job has ended, but Redis no longer holds the end of its log.")


def raise_if_failed(end: End) -> None:
    if end.error:
        raise JobFailed(end.error.code, end.error.message)


def last_start(log: Sequence[LogEntry]) -> Started | None:
    return next((event for event in reversed(log) if isinstance(event, Started)), None)


def sampled_ids(log: Sequence[LogEntry]) -> list[int]:
    return [token for event in log if isinstance(event, Sampled) for token in event.token_ids]


def logprobs_in(log: Sequence[LogEntry], kind: type[Prefill | Sampled]) -> list[Logprob]:
    return [entry for event in log if isinstance(event, kind) for entry in event.logprobs or ()]
