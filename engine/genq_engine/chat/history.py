"""Puts the tool calls of earlier turns into a form that the model's chat template can take."""

from genq_engine.chat.formats import CallShape, ReplyFormat
from genq_protocol import JobFailed, Message


def fit_calls(messages: list[Message], reply_format: ReplyFormat) -> list[Message]:
    shape = reply_format.call_shape
    if not any(message.tool_calls for message in messages):
        return messages
    if reply_format.template_writes_calls:
        return _one_call_a_turn(messages) if shape and not shape.repeats else messages
    if not shape:
        raise JobFailed("unsupported", "This model's chat template would drop the messages' tool_calls.")
    return [_calls_as_text(message, shape) if message.tool_calls else message for message in messages]


def _calls_as_text(message: Message, shape: CallShape) -> Message:
    said = [part.text for part in message.parts if part.type == "text" and part.text]
    calls = [shape.write(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.model_copy(update={"content": "\n".join(said + calls), "tool_calls": None})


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
