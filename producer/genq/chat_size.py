"""Bounds a chat from a body or a batch's row before it is validated, which takes far more memory than parsing did."""

from typing import Any

from genq.json_size import TooManyValues, measure_json
from genq_protocol.limits import MAX_CHAT_PARTS, MAX_JSON_ITEMS


def chat_excess(messages: Any) -> str | None:
    """What is too large, if anything. Whatever is not a chat is left for validation to refuse."""
    if not isinstance(messages, list):
        return None
    count = 0
    for message in messages:
        if not isinstance(message, dict):
            return None
        calls = [*_as_list(message.get("tool_calls")), {"function": message.get("function_call")}]
        count += len(_as_list(message.get("content"))) + len(_as_list(message.get("tool_calls")))
        if count > MAX_CHAT_PARTS:
            return f"a chat may have up to {MAX_CHAT_PARTS:,} parts and tool calls in all"
        try:
            for call in calls:
                _check_arguments(call)
        except TooManyValues as error:
            return f"the text of a call's arguments is too large: {error}"
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _check_arguments(call: Any) -> None:
    """Arguments are JSON inside a string, so they were not counted with the rest."""
    match call:
        case {"function": {"arguments": str(text)}} if len(text) > MAX_JSON_ITEMS:
            measure_json(text.encode(errors="surrogatepass"))
