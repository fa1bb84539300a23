"""What a job leaves behind."""

from typing import Literal

from genq_protocol.sampling import Sampling
from genq_protocol.schema import Output

FinishReason = Literal["stop", "length", "cancelled", "timeout"]


class Usage(Output):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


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
    sampling: Sampling
    model: str
    revision: str | None
    attempts: int
    worker: str | None

    @property
    def message(self) -> dict[str, str]:
        """The answer as a chat message, ready to append to `messages`."""
        return {"role": "assistant", "content": self.text}
