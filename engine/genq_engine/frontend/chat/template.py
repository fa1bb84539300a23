"""Renders messages through the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from jinja2 import Template
from transformers.utils.chat_template_utils import _compile_jinja_template

from genq_protocol import JobFailed, Message, ToolCall
from genq_protocol.tools import BrokenCall, Tool

# Templates differ in what they call an earlier turn's reasoning.
REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


class Chat(NamedTuple):
    """All that a caller gives to a template."""

    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]


def compile_template(source: str) -> Template:
    """In transformers' sandbox, with its filters. The result is cached."""
    compiled: Template = _compile_jinja_template(source)
    return compiled


def arguments_of(call: ToolCall) -> Any:
    """A call's arguments as a template takes them: an object, or their text if they are not valid JSON."""
    return call.function.arguments if isinstance(call, BrokenCall) else json.loads(call.function.arguments)


class ChatTemplate:
    def __init__(self, tokenizer: Any, takes_parts: bool) -> None:
        """With `takes_parts`, content is a list of text and images. Otherwise it is a string."""
        self._tokenizer = tokenizer
        self._takes_parts = takes_parts

    def source(self, tools: Sequence[Tool] = ()) -> str:
        """Some checkpoints have a second template for chats with tools."""
        if not self._tokenizer.chat_template:
            raise JobFailed(
                "no_chat_template", "This model has no chat template. Send a plain prompt instead of messages."
            )
        try:
            source = str(self._tokenizer.get_chat_template(tools=list(tools) or None))
            compile_template(source)
        except Exception as error:  # Each stage of compiling has errors of its own.
            raise JobFailed("chat_template_error", f"The model's chat template cannot be used: {error}") from error
        return source

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        think: bool | None = None,
        *,
        reply: bool = True,
        variables: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> str:
        """With `reply`, the text ends where the assistant's next turn begins. `now` is what the template's clock says.

        `apply_chat_template` is not used, since it always gives a template this machine's clock.
        """
        template = compile_template(self.source(tools))
        called = {call.id: call.function.name for message in messages for call in message.tool_calls or ()}
        context = {"documents": None, **(variables or {})}
        if think is not None:
            context["enable_thinking"] = think
        context |= self._tokenizer.special_tokens_map
        context |= {
            "messages": [self._as_template_expects(message, called) for message in messages],
            "tools": list(tools) or None,
            "add_generation_prompt": reply,
            "strftime_now": partial(_format_time, now or datetime.now()),
        }
        try:
            return template.render(context)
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
        if message.tool_calls:
            fields["tool_calls"] = list(map(_call_as_template_expects, message.tool_calls))
        return fields


def _call_as_template_expects(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": arguments_of(call)}
    return {"id": call.id, "type": "function", "function": function}


def _format_time(now: datetime, pattern: str) -> str:
    """Wall-clock time with no zone, as in transformers. Left to strftime, %s would use this machine's zone."""
    pattern = re.sub("%.", lambda field: str(int(now.timestamp())) if field[0] == "%s" else field[0], pattern)
    return now.replace(tzinfo=None).strftime(pattern)
