"""Turns a finished tool-call region into calls."""

import json
import secrets
import string
from collections.abc import Container, Iterator
from typing import Any

from pydantic import ValidationError

from genq_protocol import ToolCall
from genq_protocol.errors import describe

_ID_LENGTH = 9  # Mistral's templates accept only ids of this length. Other templates accept any.
_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks inside strings as they are.


def read_calls(closed_region: dict[str, Any], tool_names: Container[str]) -> list[ToolCall]:
    """Raises `ValueError` with the reason, unless every call in the region is usable."""
    if "error" in closed_region:
        raise ValueError(closed_region["error"])
    value = closed_region["value"]
    if isinstance(value, str):
        value = list(_json_values(value))
    written = value if isinstance(value, list) else [value]
    if not written:
        raise ValueError("it is empty")
    return [_read_call(call, tool_names) for call in written]


def _json_values(text: str) -> Iterator[Any]:
    """Llama 3 joins calls with semicolons."""
    while text := text.lstrip("; \t\r\n"):
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        yield value
        text = text[end:]


def _read_call(call: Any, tool_names: Container[str]) -> ToolCall:
    function = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("it names no tool")
    if name not in tool_names:
        raise ValueError(f"there is no tool named {name[:100]!r} that may be called")
    arguments = function.get("arguments", function.get("parameters"))
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    try:
        return ToolCall.model_validate(
            {"id": call_id, "function": {"name": name, "arguments": {} if arguments is None else arguments}}
        )
    except ValidationError as error:
        raise ValueError(describe(error)) from None
