"""Renders messages through the model's chat template."""

import json
from collections.abc import Sequence
from typing import Any

from genq_protocol import JobFailed, Message
from genq_protocol.tools import Tool

# Templates differ in what they call an earlier turn's reasoning.
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool) -> None:
        """With `takes_parts`, content is a list of text and images. Otherwise it is a string."""
        self._tokenizer = tokenizer
        self._takes_parts = takes_parts

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), think: bool | None = None, *, reply: bool = True
    ) -> str:
        """With `reply`, the text ends where the assistant's next turn begins."""
        if not self._tokenizer.chat_template:
            raise JobFailed(
                "no_chat_template", "This model has no chat template. Send a plain prompt instead of messages."
            )
        called = {call.id: call.function.name for message in messages for call in message.tool_calls or ()}
        chat = [self._as_template_expects(message, called) for message in messages]
        options = {} if think is None else {"enable_thinking": think}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    chat, tools=list(tools) or None, add_generation_prompt=reply, tokenize=False, **options
                )
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise JobFailed(
                "chat_template_error", f"The model's chat template refused the messages: {error}"
            ) from error

    def _as_template_expects(self, message: Message, called: dict[str, str]) -> dict[str, Any]:
        fields = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        if self._takes_parts:
            fields["content"] = [p.model_dump() if p.type == "text" else {"type": "image"} for p in message.parts]
        else:
            fields["content"] = "\n".join(part.text for part in message.parts if part.type == "text")
        if message.reasoning_content:
            fields |= dict.fromkeys(REASONING_NAMES, message.reasoning_content)
        if message.tool_call_id in called:
            fields.setdefault("name", called[message.tool_call_id])
        for call in message.tool_calls or ():
            function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
            fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return fields
