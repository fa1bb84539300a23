"""Rewrites a chat's messages and tools, as OpenAI's clients send them, in the forms that a `Request` takes."""

import json
from typing import Any

from genq.openai_api.errors import invalid
from genq_protocol import Message
from genq_protocol.limits import MAX_MESSAGES

Json = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"}
# The types of the parts that are text, and the key that holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# LangChain leaves an earlier turn's thoughts and calls among its parts. The calls are in `tool_calls` as well.
_THOUGHT_KEYS = {"reasoning": "reasoning", "thinking": "thinking"}
_CALL_TYPES = ("tool_call", "tool_use", "invalid_tool_call")


def read_messages(given: list[Json]) -> list[Json]:
    """Anything malformed is passed on as it is, for `Request` to refuse."""
    messages = []
    last_call_id = None
    for index, sent in enumerate(given):
        message = _message(sent, f"messages.{index}")
        if sent.get("role") == "function":  # The older form of a tool's result, which follows its call.
            message.setdefault("tool_call_id", last_call_id)
        if calls := _calls(sent, index):
            message["tool_calls"] = calls
            last_call_id = calls[0].get("id") if isinstance(calls[0], dict) else None
        messages.append(message)
    return messages


def read_tools(given: list[Json]) -> list[Json] | None:
    """A chat template prints a tool whole, so a hint for another server's cache must not stay in it."""
    for index, tool in enumerate(given):
        if tool.get("type") == "custom":
            raise invalid(f"tools.{index}", 'genq supports only tools of the type "function"')
    hints = ("cache_control", "prompt_cache_breakpoint")
    return [{key: value for key, value in tool.items() if key not in hints} for tool in given] or None


def _message(sent: Json, place: str) -> Json:
    """Clients send back whatever their SDK put in a reply, such as `annotations` and `parsed`."""
    message = {name: sent[name] for name in Message.model_fields if sent.get(name) is not None}
    if message.get("name") == "":
        del message["name"]
    if isinstance(role := sent.get("role"), str):
        message["role"] = _ROLES.get(role, role)
    thoughts = ""
    if isinstance(content := sent.get("content"), list) and len(content) <= MAX_MESSAGES:
        message["content"], thoughts = _parts(sent, f"{place}.content")
    if not sent.get("reasoning_content"):
        message.pop("reasoning_content", None)
        message["reasoning"] = sent.get("reasoning") or thoughts or None
    if role == "assistant" and not message.get("content"):
        if sent.get("audio"):
            raise invalid(f"{place}.audio", "genq does not support audio")
        message["content"] = sent.get("refusal") or ""
    if role == "function":
        message.setdefault("content", "")
    return message


def _parts(message: Json, place: str) -> tuple[list[Json], str]:
    """The parts, without keys such as `cache_control` that the model never sees, and the thoughts among them."""
    is_reply = message.get("role") == "assistant"
    parts: list[Json] = []
    thoughts = []
    for index, sent in enumerate(message["content"]):
        match sent:
            case str():
                parts.append({"type": "text", "text": sent})
            case {"type": str(kind)} if kind in _TEXT_KEYS:
                if not isinstance(text := sent.get(_TEXT_KEYS[kind]), str):
                    raise invalid(f"{place}.{index}.{_TEXT_KEYS[kind]}", "it must be a string")
                parts.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": url} | url}:
                if not (isinstance(url, str) and url.startswith("data:")):
                    raise invalid(f"{place}.{index}.image_url", "genq opens no path or URL: send a base64 data: URL")
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case {"type": str(kind)} if is_reply and kind in _THOUGHT_KEYS:
                if isinstance(thought := sent.get(_THOUGHT_KEYS[kind]), str):
                    thoughts.append(thought)
            case {"type": kind} if is_reply and kind in _CALL_TYPES:
                if not (message.get("tool_calls") or message.get("function_call")):
                    raise invalid(f"{place}.{index}", "this call would be lost: put it in the message's tool_calls")
            case {"type": "redacted_thinking"} if is_reply:
                pass
            case _:
                raise invalid(f"{place}.{index}", "genq supports only parts that are text or images")
    return parts, "".join(thoughts)


def _calls(sent: Json, index: int) -> list[Any]:
    """`function_call` is the older form of a single call."""
    calls = sent.get("tool_calls")
    if not calls and sent.get("function_call"):
        calls = [{"function": sent["function_call"]}]
    if not isinstance(calls, list) or len(calls) > MAX_MESSAGES:
        return []
    return [_call(call, _made_up_id(index, position)) for position, call in enumerate(calls)]


def _call(sent: Any, spare_id: str) -> Any:
    """A call that was cut off may lack its id, its name or its arguments."""
    match sent:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            arguments = json.dumps({"input": text}, ensure_ascii=False)
        case {"function": dict(function)}:
            name = function.get("name") or ""
            arguments = function.get("arguments") or ""
        case _:
            return sent
    call_id = spare_id if sent.get("id") is None else sent["id"]
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _made_up_id(index: int, position: int) -> str:
    """Nine letters and digits, as Mistral's templates demand."""
    return f"c{index:04}{position:04}"
