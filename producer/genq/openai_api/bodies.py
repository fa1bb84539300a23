"""The fields of a request's body that genq lacks, or spells another way. The rest are `Sampling`'s."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from genq_protocol.limits import MAX_TOP_LOGPROBS
from genq_protocol.request import JobId
from genq_protocol.schema import Input

MOST_SAMPLES = 128

# Clients send these as a matter of course, and an answer is still right without them.
_IGNORED = {
    *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token"),  # llama.cpp's.
}
_TopN = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    shape: dict[str, Any] | None = Field(default=None, alias="schema")


class _ResponseFormat(_JsonSchema):
    """llama.cpp takes a schema at this level too."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @property
    def constraint(self) -> dict[str, Any] | None:
        shape = (self.json_schema or self).shape
        if self.type == "json_schema" and shape is None:
            raise ValueError("response_format: the type json_schema needs json_schema.schema")
        return None if self.type == "text" else {"type": "object"} if shape is None else shape


class _TemplateOptions(Input):
    enable_thinking: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    n: int = Field(default=1, ge=1, le=MOST_SAMPLES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None
    request_id: JobId | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    n_predict: int | None = None
    n_probs: _TopN = 0
    typical_p: float | None = Field(default=None, validation_alias=AliasChoices("typical_p", "typ_p"))

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("the body is not a JSON object")
        kept = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        return {name: value for name, value in kept.items() if value != "" or name == "prompt"}


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(fail_fast=True)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _TopN = 0
    think: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    modalities: list[Literal["text"]] = []


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: Any = None
    best_of: int = 1
