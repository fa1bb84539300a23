"""What a job leaves behind."""

from collections.abc import Sequence
from typing import Self

from genq_protocol.errors import JobFailed
from genq_protocol.events import Content, End, Event, FinishReason, Started, Usage, UsedSampling
from genq_protocol.sampling import Sampling
from genq_protocol.schema import Output


class Timings(Output):
    """Seconds. `queue` and `first_token` count from the submit; None means the job never got that far."""

    queue: float | None = None
    first_token: float | None = None
    prefill: float | None = None
    decode: float | None = None


class Result(Output):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    sampling: UsedSampling
    model: str
    revision: str | None
    attempts: int
    worker: str | None

    @property
    def message(self) -> dict[str, str]:
        """The answer as a chat message, ready to append to `messages`."""
        return {"role": "assistant", "content": self.text}

    @classmethod
    def from_log(cls, log: Sequence[Event], model: str, asked: Sampling) -> Self:
        """Sum up the whole log of an ended job. Raises `JobFailed` if that is how it ended."""
        end = log[-1]
        assert isinstance(end, End)
        raise_if_failed(end)
        assert end.finish_reason
        started = last_start(log)
        return cls(
            text="".join(event.text for event in log if isinstance(event, Content)),
            token_ids=sampled_ids(log),
            finish_reason=end.finish_reason,
            usage=end.usage,
            timings=_timings(log) if started else Timings(),
            sampling=started.sampling if started else asked,
            model=model,
            revision=started.revision if started else None,
            attempts=started.attempt if started else 0,
            worker=started.worker if started else None,
        )


def raise_if_failed(end: End) -> None:
    if end.error:
        raise JobFailed(end.error.code, end.error.message)


def last_start(log: Sequence[Event]) -> Started | None:
    return next((event for event in reversed(log) if isinstance(event, Started)), None)


def sampled_ids(log: Sequence[Event]) -> list[int]:
    return [token for event in log if isinstance(event, Content | End) for token in event.token_ids]


def _timings(log: Sequence[Event]) -> Timings:
    queue = log[0].elapsed
    first = next((event.elapsed for event in log if isinstance(event, Content | End) and event.token_ids), None)
    if first is None:
        return Timings(queue=queue)
    return Timings(
        queue=queue,
        first_token=first,
        prefill=round(first - queue, 3),
        decode=round(log[-1].elapsed - first, 3),
    )
