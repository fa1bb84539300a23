"""Other ways to write a chat's messages, for templates that cannot take them as they are."""

import hashlib
import json
from itertools import takewhile

from genq_engine.frontend.chat.template import Chat
from genq_engine.frontend.replies.call_shapes import CallShape
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_protocol import Message, ToolCall
from genq_protocol.prompts import images_in
from genq_protocol.tools import BrokenCall, FunctionCall

_SHORT_ID_LENGTH = 9


def fit_calls(messages: list[Message], reply_format: ReplyFormat) -> list[Message]:
    """Write earlier calls as the model itself writes calls."""
    shape = reply_format.call_shape
    if not shape or not any(message.tool_calls for message in messages):
        return messages
    if reply_format.template_writes_calls:
        return messages if shape.repeats else _one_call_a_turn(messages)
    return [_calls_as_text(message, shape) if message.tool_calls else message for message in messages]


def merge_instructions(chat: Chat) -> Chat:
    """The leading system and developer messages become one system message."""
    leading = list(takewhile(lambda message: message.role in ("system", "developer"), chat.messages))
    if not leading or images_in(leading) or any(message.tool_calls for message in leading):
        return chat
    text = "\n\n".join(filter(None, map(_text_of, leading)))
    merged = leading[0].model_copy(update={"role": "system", "content": text})
    return chat._replace(messages=[merged, *chat.messages[len(leading) :]])


def split_calls(chat: Chat) -> Chat:
    """Some templates take only one call in a turn."""
    return chat._replace(messages=_one_call_a_turn(chat.messages))


def move_preambles_to_reasoning(chat: Chat) -> Chat:
    """gpt-oss's template refuses a call that has both reasoning and content, so the two are joined."""

    def moved(message: Message) -> Message:
        if not (message.tool_calls and message.reasoning_content and message.content) or images_in([message]):
            return message
        reasoning = f"{message.reasoning_content}\n\n{_text_of(message)}".rstrip()
        return message.model_copy(update={"content": None, "reasoning_content": reasoning})

    return chat._replace(messages=list(map(moved, chat.messages)))


def wrap_broken_arguments(chat: Chat) -> Chat:
    """Some templates take only an object as a call's arguments, so broken JSON is put inside one."""

    def wrapped(call: ToolCall) -> ToolCall:
        if not isinstance(call, BrokenCall):
            return call
        arguments = json.dumps({"arguments": call.function.arguments})
        return ToolCall(id=call.id, function=FunctionCall(name=call.function.name, arguments=arguments))

    messages = [
        message.model_copy(update={"tool_calls": list(map(wrapped, message.tool_calls))})
        if message.tool_calls
        else message
        for message in chat.messages
    ]
    return chat._replace(messages=messages)


def shorten_call_ids(chat: Chat) -> Chat:
    """Mistral's templates take only ids of nine letters and digits, and other servers make longer ones."""

    def short(call_id: str) -> str:
        if len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def shortened(message: Message) -> Message:
        calls = [call.model_copy(update={"id": short(call.id)}) for call in message.tool_calls or ()]
        answered = None if message.tool_call_id is None else short(message.tool_call_id)
        return message.model_copy(update={"tool_calls": calls or message.tool_calls, "tool_call_id": answered})

    return chat._replace(messages=list(map(shortened, chat.messages)))


def _text_of(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if part.type == "text" and part.text)


def _calls_as_text(message: Message, shape: CallShape) -> Message:
    calls = [shape.write(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    content = "\n".join(filter(None, [_text_of(message), *calls]))
    return message.model_copy(update={"content": content, "tool_calls": None})


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call of a turn moves to a turn of its own, just before its result."""
    answered = {message.tool_call_id for message in messages}
    moved: dict[str | None, Message] = {}
    fitted = []
    for message in messages:
        if turn := moved.pop(message.tool_call_id, None):
            fitted.append(turn)
        calls = message.tool_calls or []
        further = {call.id: Message(role=message.role, tool_calls=[call]) for call in calls[1:] if call.id in answered}
        moved.update(further.items())
        staying = calls[:1] + [call for call in calls[1:] if call.id not in further]
        fitted.append(message.model_copy(update={"tool_calls": staying}) if further else message)
    return fitted
