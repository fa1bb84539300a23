"""What a producer asks for."""

from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from genq_protocol.sampling import Sampling
from genq_protocol.schema import Input, Text, TokenId

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
# While urgent work keeps arriving, one start in this many still goes to less urgent work.
LOW_PRIORITY_TURN = 16

DEFAULT_RESULT_TTL = 24 * 60 * 60
_TEN_YEARS = 10 * 365 * 24 * 60 * 60


def _not_empty(prompt: str | list[int]) -> str | list[int]:
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


Seconds = Annotated[float, Field(gt=0, le=_TEN_YEARS)]
Name = Annotated[Text, Field(min_length=1, max_length=256)]
JOB_ID = r"[A-Za-z0-9_-]{1,128}"
JobId = Annotated[str, Field(pattern=f"^{JOB_ID}$")]
# Choosing the branch first gives one error for a bad prompt, not one for each form it might have had.
Prompt = Annotated[
    Annotated[Text, Tag("text")] | Annotated[list[TokenId], Tag("ids")],
    Discriminator(lambda prompt: "text" if isinstance(prompt, str | bytes) else "ids"),
    AfterValidator(_not_empty),
]


class Message(Input):
    role: Name
    content: Text
    name: Name | None = None


class Request(Input):
    """One generation job. Give `prompt` (text or token ids) or `messages`."""

    prompt: Prompt | None = None
    messages: list[Message] | None = Field(default=None, min_length=1)
    sampling: Sampling = Sampling()
    model: Name | None = None
    priority: Priority = "normal"
    job_id: JobId | None = None
    group: Name | None = None
    timeout: Seconds | None = None
    queue_timeout: Seconds | None = None
    result_ttl: Seconds = DEFAULT_RESULT_TTL
    cache_scope: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _explain_slips(cls, given: object) -> object:
        if isinstance(given, dict):
            prompt = given.get("prompt")
            if misplaced := sorted(given.keys() & Sampling.model_fields.keys()):
                raise ValueError(f"{misplaced[0]} belongs in sampling=Sampling(...)")
            if isinstance(prompt, Request | int | float | dict) or (
                isinstance(prompt, list) and prompt and isinstance(prompt[0], str | dict | Message | Request)
            ):
                raise ValueError(
                    "prompt is one text or a list of token ids: a chat goes in messages=, and Requests in submit_many"
                )
        return given

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages, and not both")
        return self
