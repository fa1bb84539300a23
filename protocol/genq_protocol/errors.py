"""The errors that users catch."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from pydantic import ValidationError
from pydantic_core import ErrorDetails

ErrorCode = Literal[
    "invalid_request",
    "empty_prompt",
    "prompt_too_long",
    "invalid_token_id",
    "no_chat_template",
    "chat_template_error",
    "unsupported",
    "invalid_constraint",
    "invalid_image",
    "no_token_allowed",
    "non_finite_logits",
    "model_changed",
    "worker_lost",
    "log_lost",
    "internal_error",
]

_LONGEST_QUOTE = 300
# The fields that take one of several forms. In an error's location, pydantic follows each with the form's tag.
_TAGGED_FIELDS = ("prompt", "negative_prompt", "content", "tool_choice")


class GenqError(Exception):
    """The base of every error below. Its message is written to be shown to a user as it is."""


class JobFailed(GenqError):
    """The job ended without a result. `code` is one of `ErrorCode`."""

    def __init__(self, code: ErrorCode | str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message.encode(errors="replace").decode()  # It may quote junk, and has to fit in JSON.

    def __str__(self) -> str:
        return self.message


class JobNotFound(GenqError):
    """No job has this id: it was never submitted, was deleted, or has expired."""


class JobConflict(GenqError):
    """The id belongs to a job with another request, or the job is in the wrong state for the call."""


class RedisUnavailable(GenqError):
    """Redis could not be reached, or refused the call.

    After a submit, `job_ids` are the jobs that were queued all the same, or may have been.
    """

    job_ids: Sequence[str] = ()


class RedisRefused(RedisUnavailable):
    """Redis answered with an error, so asking again at once would not help."""


class ModelError(GenqError):
    """The model could not be found or loaded, or genq would run it wrongly."""


def describe(error: ValidationError) -> str:
    """One line that names each wrong field, and quotes no value."""
    problems = []
    for problem in error.errors(include_url=False, include_context=False)[:5]:
        place = ".".join(shortened(str(step)) for step in _without_tags(problem["loc"]))
        problems.append(": ".join(filter(None, [place, what_is_wrong(problem)])))
    return "; ".join(problems)


def _without_tags(location: Sequence[int | str]) -> Iterator[int | str]:
    """Leaves out the tags of unions, which are not steps in the caller's data."""
    steps = iter(location)
    for step in steps:
        yield step
        if step not in _TAGGED_FIELDS:
            continue
        tag = next(steps, None)
        if tag == "parts":
            yield from islice(steps, 1)  # The part's index.
            next(steps, None)  # A part is a union too, and its type is the tag.


def what_is_wrong(problem: ErrorDetails) -> str:
    if problem["type"] == "extra_forbidden":
        return "unknown field"
    return shortened(problem["msg"].removeprefix("Value error, "))


def shortened(text: str) -> str:
    """For a message that quotes a name from the input, which may be of any length."""
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
