"""What a job leaves behind."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from genq_protocol.errors import JobFailed
from genq_protocol.events import (
    Content,
    End,
    FinishReason,
    LogEntry,
    Logprob,
    Prefill,
    Reasoning,
    Sampled,
    Started,
    ToolCalled,
    Usage,
    UsedSampling,
)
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
        return model.model_validate_json(self.text)

    @classmethod
    def from_log(cls, log: Sequence[LogEntry], model: str, asked: Sampling) -> Self:
        """Sum up the whole log of an ended job. Raises `JobFailed` if that is how it ended."""
        end = log[-1]
        assert isinstance(end, End)
        raise_if_failed(end)
        assert end.finish_reason
        started = last_start(log)
        sampling = started.sampling if started else asked
        contents = [event for event in log if isinstance(event, Content)]
        return cls(
            text="".join(event.text for event in contents),
            reasoning="".join(event.text for event in log if isinstance(event, Reasoning)),
            tool_calls=[event.tool_call for event in log if isinstance(event, ToolCalled)],
            failed_tool_calls=[FailedCall(text=e.text, reason=e.failed_call) for e in contents if e.failed_call],
            token_ids=sampled_ids(log),
            logprobs=None if sampling.logprobs is None else logprobs_in(log, Sampled),
            prompt_logprobs=None if sampling.prompt_logprobs is None else logprobs_in(log, Prefill),
            finish_reason=end.finish_reason,
            usage=end.usage,
            timings=_timings(log) if started else Timings(),
            sampling=sampling,
            model=model,
            revision=started.revision if started else None,
            attempts=started.attempt if started else 0,
            worker=started.worker if started else None,
        )


def raise_if_failed(end: End) -> None:
    if end.error:
        raise JobFailed(end.error.code, end.error.message)


def last_start(log: Sequence[LogEntry]) -> Started | None:
    return next((event for event in reversed(log) if isinstance(event, Started)), None)


def sampled_ids(log: Sequence[LogEntry]) -> list[int]:
    return [token for event in log if isinstance(event, Sampled) for token in event.token_ids]


def logprobs_in(log: Sequence[LogEntry], kind: type[Prefill | Sampled]) -> list[Logprob]:
    return [entry for event in log if isinstance(event, kind) for entry in event.logprobs or ()]


def _timings(log: Sequence[LogEntry]) -> Timings:
    queue = next(event.elapsed for event in log if isinstance(event, Started))
    first = next((event.elapsed for event in log if isinstance(event, Sampled) and event.token_ids), None)
    if first is None:
        return Timings(queue=queue)
    return Timings(
        queue=queue,
        first_token=first,
        prefill=round(first - queue, 3),
        decode=round(log[-1].elapsed - first, 3),
    )
