"""The fields of a request's body that genq lacks, or spells another way. The rest are `Sampling`'s."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from genq.openai_api.errors import invalid
from genq_protocol.limits import MAX_MESSAGES, MAX_TOOLS, MAX_TOP_LOGPROBS
from genq_protocol.request import JobId
from genq_protocol.schema import Name

MOST_SAMPLES = 128

# Clients send these as a matter of course, and an answer is still right without them.
_IGNORED = {
    *("store", "metadata", "service_tier", "prediction", "verbosity"),
    *("prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("cache_prompt", "id_slot", "n_keep", "timings_per_token"),  # llama.cpp's.
}
_SHAPE_THE_RESPONSE = {"n", "stream", "stream_options", "request_id", "parallel_tool_calls", "echo"}
_TopN = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel, extra="allow"):
    shape: dict[str, Any] | None = Field(default=None, alias="schema")

    @property
    def is_only_a_name(self) -> bool:
        """OpenAI lets the schema be left out. Any other key suggests a schema that was put in the wrong place."""
        keys = (self.model_extra or {}).keys()
        return "name" in keys and keys <= {"name", "description", "strict"}


class _ResponseFormat(_JsonSchema):
    """llama.cpp takes a schema at this level too."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @property
    def constraint(self) -> dict[str, Any] | None:
        holder = self.json_schema or self
        shape = holder.shape
        if self.type == "json_schema" and shape is None and not holder.is_only_a_name:
            raise invalid("response_format", "the type json_schema needs json_schema.schema")
        if self.type == "text":
            return None
        return {"type": "object"} if shape is None else shape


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
    cache_scope: Name | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        return {name: value for name, value in kept.items() if value != "" or name == "prompt"}

    def without_input(self) -> Self:
        """A copy with only the few small fields that the response depends on."""
        kept = _SHAPE_THE_RESPONSE & type(self).model_fields.keys()
        return cast(Self, self.model_construct(**{name: getattr(self, name) for name in kept}))


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _TopN = 0
    think: bool | None = None
    reasoning_effort: Any = None
    chat_template_kwargs: Any = None
    modalities: list[Literal["text"]] = Field(default=[], fail_fast=True)

    @field_validator("tools", mode="before")
    @classmethod
    def _empty_in_any_form(cls, tools: object) -> object:
        """Some languages, such as Lua, write an empty list as `{}`."""
        return tools or []


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: Any = None
    best_of: int = 1
