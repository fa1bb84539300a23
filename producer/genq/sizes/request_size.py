"""Bounds the fields of a body or a batch's row before they are validated, which takes far more memory than parsing."""

from collections.abc import Iterator
from typing import Any

from genq.sizes.json_size import TooManyValues, measure_json
from genq_protocol.limits import MAX_CHAT_PARTS, MAX_TOOL_VALUES
from genq_protocol.schema import has_more_values


def find_excess(fields: dict[str, Any]) -> tuple[str, str] | None:
    """The field that is too large and why, if there is one. Whatever is malformed is left for validation to refuse."""
    if has_more_values(_as_list(fields.get("tools")), MAX_TOOL_VALUES):
        return "tools", f"they may have up to {MAX_TOOL_VALUES:,} JSON values in all"
    for field in ("messages", "negative_prompt"):
        messages = [message for message in _as_list(fields.get(field)) if isinstance(message, dict)]
        if _count_parts(messages) > MAX_CHAT_PARTS:
            return field, f"a chat may have up to {MAX_CHAT_PARTS:,} parts and tool calls in all"
        if problem := _excess_in_arguments(messages):
            return field, problem
    return None


def _count_parts(messages: list[dict[str, Any]]) -> int:
    return sum(len(_as_list(message.get(name))) for message in messages for name in ("content", "tool_calls"))


def _excess_in_arguments(messages: list[dict[str, Any]]) -> str | None:
    """Arguments are mostly JSON inside a string, so they were not counted with the rest."""
    arguments = list(_arguments_in(messages))
    texts = (text.encode(errors="surrogatepass") for text in arguments if isinstance(text, str))
    try:
        in_texts = sum(measure_json(text).values for text in texts)
    except TooManyValues as error:
        return f"the text of a call's arguments is too large: {error}"
    if has_more_values(arguments, MAX_TOOL_VALUES - in_texts):
        return f"the arguments of its calls may have up to {MAX_TOOL_VALUES:,} JSON values in all"
    return None


def _arguments_in(messages: list[dict[str, Any]]) -> Iterator[Any]:
    for message in messages:
        functions = [call.get("function") for call in _as_list(message.get("tool_calls")) if isinstance(call, dict)]
        for function in [*functions, message.get("function_call")]:
            if isinstance(function, dict):
                yield function.get("arguments")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
