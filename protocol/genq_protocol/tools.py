"""Tools that a model may call, and its calls, in OpenAI's shapes."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from genq_protocol.limits import MAX_GRAMMAR_BYTES, MAX_TOOLS
from genq_protocol.schema import Input, JsonObject, Name, Output, Text, plain_json


def small_enough(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema, ensure_ascii=False).encode()) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it is larger than {MAX_GRAMMAR_BYTES} bytes")
    return schema


def _check_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError("the function needs a name")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError("the function's parameters are a JSON Schema object")
    return small_enough(tool)


# A dict and not a model, so that the chat template prints it as it was written.
Tool = Annotated[JsonObject, AfterValidator(_check_tool)]


def is_strict(tool: dict[str, Any]) -> bool:
    return tool["function"].get("strict") is True


def tool_name(tool: Tool) -> str:
    return str(tool["function"]["name"])


class _FunctionName(Input):
    name: Name


class NamedTool(Input):
    type: Literal["function"] = "function"
    function: _FunctionName


class _ListedFunction(_FunctionName, extra="ignore"):
    """Clients often list a tool's whole definition. Only its name counts."""


class _ListedTool(Input):
    type: Literal["function"] = "function"
    function: _ListedFunction


class _Allowed(Input):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_ListedTool] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedTools(Input):
    """The model is shown every tool, so the prompt's prefix stays cached, and may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _form_of_choice(choice: object) -> str:
    if isinstance(choice, str):
        return "word"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "allowed" if kind == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("word")]
    | Annotated[NamedTool, Tag("named")]
    | Annotated[AllowedTools, Tag("allowed")],
    Discriminator(_form_of_choice),
    BeforeValidator(lambda choice: "auto" if choice is None else choice),
]


class FunctionCall(Output):
    name: Text
    arguments: Text  # A JSON object.

    @field_validator("arguments", mode="before")
    @classmethod
    def _is_an_object(cls, given: object) -> object:
        try:
            arguments = json.loads(given or "{}") if isinstance(given, str) else given
        except RecursionError:
            raise ValueError("they are nested too deep") from None
        if not isinstance(arguments, dict):
            raise ValueError("they are not a JSON object")
        return json.dumps(plain_json(arguments), ensure_ascii=False)


class ToolCall(Output):
    id: Text
    type: Literal["function"] = "function"
    function: FunctionCall


class _BrokenFunctionCall(FunctionCall):
    @field_validator("arguments", mode="before")
    @classmethod
    def _is_an_object(cls, given: object) -> object:
        """Replaces the check of the same name: any text is kept as it was written."""
        return given if isinstance(given, str) else json.dumps(plain_json({"": given})[""], ensure_ascii=False)


class BrokenCall(ToolCall):
    """A call in an earlier turn whose arguments are not a JSON object, usually because they were cut off."""

    function: _BrokenFunctionCall


def _whole_or_broken(given: object, as_whole: ValidatorFunctionWrapHandler) -> object:
    try:
        return as_whole(given)
    except ValidationError:
        return BrokenCall.model_validate(given)


EarlierCall = Annotated[ToolCall, WrapValidator(_whole_or_broken)]


class FailedCall(Output):
    """Something that the model began as a tool call, and that is not a usable one."""

    text: str
    reason: str
