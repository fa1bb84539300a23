"""What a producer asks for."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, model_validator

from genq_protocol.limits import MAX_TOOLS
from genq_protocol.priorities import Priority
from genq_protocol.prompts import Message, Messages, Prompt, as_chat, images_in
from genq_protocol.sampling import SETTING_NAMES, Sampling
from genq_protocol.schema import Input, JsonObject, Name
from genq_protocol.tools import AllowedTools, NamedTool, Tool, ToolChoice, is_strict, tool_name

DEFAULT_RESULT_TTL = 24 * 60 * 60
_TEN_YEARS = 10 * 365 * 24 * 60 * 60

Seconds = Annotated[float, Field(gt=0, le=_TEN_YEARS)]
JOB_ID = r"[A-Za-z0-9_-]{1,128}"
JobId = Annotated[str, Field(pattern=f"^{JOB_ID}$")]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# A template gets these from genq, the tokenizer or Jinja.
_RESERVED_VARIABLES = {
    *("messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message"),
    *("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"),
    *("strftime_now", "raise_exception", "range", "dict", "namespace", "cycler", "joiner", "lipsum", "self"),
}
_BOOLEAN = TypeAdapter(bool)


def _as_switch(given: object) -> bool:
    try:
        return _BOOLEAN.validate_python(given)
    except ValidationError:
        raise ValueError("enable_thinking must be true or false") from None


def _check_variables(variables: dict[str, Any]) -> dict[str, Any] | None:
    if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
        raise ValueError(f"{reserved[0]} is set by genq, and cannot be given here")
    # A template would take null for false, and "false" for true.
    if variables.get("enable_thinking") is None:
        variables.pop("enable_thinking", None)
    else:
        variables["enable_thinking"] = _as_switch(variables["enable_thinking"])
    return variables or None


_TemplateVariables = Annotated[JsonObject, AfterValidator(_check_variables)]


class Request(Input):
    """One generation job. Give `prompt` (text or token ids) or `messages`."""

    prompt: Prompt | None = None
    messages: Messages | None = None
    sampling: Sampling = Field(default_factory=Sampling)
    think: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: _TemplateVariables | None = None
    tools: list[Tool] | None = Field(default=None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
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
    def _explain_common_mistakes(cls, given: object) -> object:
        if isinstance(given, dict):
            prompt = given.get("prompt")
            if misplaced := sorted(given.keys() & SETTING_NAMES):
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
        if self.messages is None and (self.think is not None or self.tools):
            raise ValueError("think and tools work through the chat template, so they need messages, not prompt")
        if self.messages is None and (self.reasoning_effort or self.chat_template_kwargs):
            raise ValueError(
                "reasoning_effort and chat_template_kwargs go to the chat template, so they need messages, not prompt"
            )
        return self

    @model_validator(mode="after")
    def _choice_fits_tools(self) -> Self:
        names = [tool_name(tool) for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise ValueError("tools: two have the same name")
        if (self.must_call and not names) or not self._chosen_names <= set(names):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        if self.must_call and self.sampling.constraint:
            raise ValueError(f"tool_choice forces a call, so {self.sampling.constraint} would have no answer to shape")
        return self

    @property
    def image_count(self) -> int:
        return len(images_in(as_chat(self.messages) + as_chat(self.sampling.negative_prompt)))

    @property
    def thinking_switch(self) -> tuple[str, bool] | None:
        """The field that turns thinking on or off, and which of the two it asks for. None leaves it to the model."""
        if self.think is not None:
            return "think", self.think
        if self.chat_template_kwargs and "enable_thinking" in self.chat_template_kwargs:
            return "chat_template_kwargs", self.chat_template_kwargs["enable_thinking"]
        if self.reasoning_effort:
            return "reasoning_effort", self.reasoning_effort not in ("none", "minimal")
        return None

    @property
    def wants_thought(self) -> bool | None:
        switch = self.thinking_switch
        return switch[1] if switch else None

    @property
    def needs_grammar(self) -> bool:
        return bool(self.sampling.constraint) or self.must_call or any(map(is_strict, self.callable_tools))

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_many(self) -> bool:
        """A tool that is chosen by name is called once."""
        return not isinstance(self.tool_choice, NamedTool)

    @property
    def offered_tools(self) -> list[Tool]:
        """The tools that the model is shown."""
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def callable_tools(self) -> list[Tool]:
        if chosen := self._chosen_names:
            return [tool for tool in self.offered_tools if tool_name(tool) in chosen]
        return self.offered_tools

    @property
    def _chosen_names(self) -> set[str]:
        """The tools that `tool_choice` names."""
        if isinstance(self.tool_choice, AllowedTools):
            return {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
        return {self.tool_choice.function.name} if isinstance(self.tool_choice, NamedTool) else set()
