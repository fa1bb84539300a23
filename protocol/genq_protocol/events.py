"""What a job's stream carries. The log is the list of these events, and the result is built from it."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from genq_protocol.errors import JobFailed
from genq_protocol.logprobs import Logprob as Logprob
from genq_protocol.sampling import SETTING_NAMES, Sampling
from genq_protocol.schema import Output
from genq_protocol.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "timeout"]


# The errors that a newer worker's settings can cause: an unknown field, or a wider range. Any other means damage.
_BEYOND_THIS_VERSION = {
    "extra_forbidden",
    "literal_error",
    "greater_than",
    "greater_than_equal",
    "less_than",
    "less_than_equal",
    "too_long",
    "string_too_long",
}


def _known_settings(sampling: object, validate: ValidatorFunctionWrapHandler) -> object:
    if isinstance(sampling, Sampling):  # A worker's own settings, which it checked when it read the request.
        return sampling
    if not isinstance(sampling, dict):
        return validate(sampling)
    known = {name: value for name, value in sampling.items() if name in SETTING_NAMES}
    try:
        return validate(known)
    except ValidationError as error:
        newer = {problem["loc"][0] for problem in error.errors() if problem["type"] in _BEYOND_THIS_VERSION}
    return validate({name: value for name, value in known.items() if name not in newer})


# A worker echoes every setting that it used. A newer worker may know more settings, and allow more values.
UsedSampling = Annotated[Sampling, WrapValidator(_known_settings)]


class Usage(Output):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Error(Output):
    code: str
    message: str


class _Event(Output):
    seq: int
    elapsed: float  # Seconds since the job was submitted.


class Started(_Event):
    """A worker has taken the job, or taken it over."""

    type: Literal["started"] = "started"
    worker: str
    attempt: int
    sampling: UsedSampling
    prompt_tokens: int
    revision: str | None = None
    prompt_time: datetime | None = None  # The date and time that a chat template was given. A resume keeps it.


class Prefill(_Event):
    type: Literal["prefill"] = "prefill"
    done: int
    total: int
    logprobs: list[Logprob] | None = None  # The next entries of `prompt_logprobs`.


class Sampled(_Event):
    """`token_ids` are those sampled since the last event. Text can lag behind them: it may be held back."""

    token_ids: list[int] = Field(default_factory=list)
    logprobs: list[Logprob] | None = None  # One for each token id.
    mirostat_mu: float | None = None  # A worker that takes over needs it, and cannot work it out from the ids.


class Reasoning(Sampled):
    type: Literal["reasoning"] = "reasoning"
    text: str


class Content(Sampled):
    type: Literal["content"] = "content"
    text: str
    failed_call: str | None = None  # If the text is a tool call that cannot be used, this is the reason.


class ToolCalled(Sampled):
    type: Literal["tool_call"] = "tool_call"
    tool_call: ToolCall


class End(Sampled):
    """The last event. It has either a `finish_reason` or an `error`."""

    type: Literal["end"] = "end"
    finish_reason: FinishReason | str | None = None  # A newer worker may have more reasons.
    stopped_early: bool | None = None  # True if a stop string or token ended an answer before it fit its constraint.
    error: Error | None = None
    usage: Usage

    @model_validator(mode="after")
    def _says_how(self) -> Self:
        if not (self.finish_reason or self.error):
            raise ValueError("it has neither a finish_reason nor an error")
        return self


class UnknownEvent(_Event):
    """An event from a newer worker, of a type that this genq does not know. Readers skip it, but count its seq."""

    type: str
    elapsed: float = 0.0


Event = Started | Prefill | Reasoning | Content | ToolCalled | End
LogEntry = Event | UnknownEvent

_EVENT = TypeAdapter[Event](Annotated[Event, Field(discriminator="type")])


def parse_event(entry: bytes) -> LogEntry:
    """Raises `JobFailed` if the entry is damaged."""
    try:
        return _parse_any_type(entry)
    except ValidationError:  # Its message would quote the answer.
        raise JobFailed("internal_error", "The job's log has an entry that this genq cannot read.") from None


def _parse_any_type(entry: bytes) -> LogEntry:
    try:
        return _EVENT.validate_json(entry)
    except ValidationError as error:
        if error.errors(include_input=False)[0]["type"] != "union_tag_invalid":
            raise
    return UnknownEvent.model_validate_json(entry)
