"""One generation in progress, and the news it gives of itself."""

from dataclasses import dataclass, field

from genq_engine.sampling.sampler import SamplerSettings
from genq_engine.scheduling.scheduler import Schedulable
from genq_engine.text.output import OutputText
from genq_protocol import FinishReason, JobFailed, Sampling, Usage

Ending = FinishReason | JobFailed


@dataclass(slots=True)
class Update:
    """What one step did for one job. Nothing follows an update that has an `ending`."""

    job_id: str
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    prefilled: int | None = None  # Prompt tokens done, when the step advanced the prompt.
    ending: Ending | None = None


@dataclass(eq=False, kw_only=True)
class Job(Schedulable):
    id: str
    sampling: Sampling  # With every default filled in.
    sampler_settings: SamplerSettings
    prompt_tokens: int
    max_tokens: int
    stop_ids: frozenset[int]
    output: OutputText
    prefilled: int = 0  # The furthest it has been: preemption does not set it back.
    isolated: bool = False  # It met a NaN, and is being recomputed apart from the prefix cache.

    @property
    def completion_tokens(self) -> int:
        return len(self.sequence.token_ids) - self.prompt_tokens

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=min(self.cached_tokens or 0, self.prompt_tokens),
            completion_tokens=self.completion_tokens,
        )

    def append(self, token_id: int) -> tuple[str, FinishReason | None]:
        """Take a sampled token. Return the text it releases, and the reason if it is the last."""
        self.sequence.token_ids.append(token_id)
        if token_id in self.stop_ids:
            return "", "stop"
        text = self.output.push(token_id)
        if self.output.stopped:
            return text, "stop"
        return text, "length" if self.completion_tokens >= self.max_tokens else None
