"""Finds a way to write a chat that the model's template accepts, and from which it drops nothing.

A template may trim, escape or cut a message's text, so searching its output for that text proves nothing. It is
tried on the chat's outline instead: the same messages, with a numbered tag in place of each text.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Sequence
from datetime import datetime

from cachetools import LRUCache

from genq_engine.frontend.chat import history, tool_definitions
from genq_engine.frontend.chat.template import Chat, ChatTemplate
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_protocol import JobFailed, Message, ToolCall
from genq_protocol.prompts import TextPart
from genq_protocol.tools import BrokenCall

Rewrite = Callable[[Chat], Chat]

_REWRITES: tuple[Rewrite, ...] = (
    history.merge_instructions,
    history.split_calls,
    history.move_preambles_to_reasoning,
    history.wrap_broken_arguments,
    history.shorten_call_ids,
    tool_definitions.complete_functions,
    tool_definitions.complete_parameters,
    tool_definitions.spell_out_defaults,
)
_OUTLINES_KEPT = 4096
_TAG = re.compile(r"genq(\d+)tag", re.IGNORECASE)


class ChatFitter:
    """Chooses the rewrites that a chat needs for one template. Any thread may call it."""

    def __init__(self, template: ChatTemplate, source: str, reply_format: ReplyFormat) -> None:
        self._template = template
        self._rewrites = (*_REWRITES, _leave_out_effort) if "enable_thinking" in source else _REWRITES
        self._reply_format = reply_format
        self._known = LRUCache[bytes, list[Rewrite]](_OUTLINES_KEPT)
        self._lock = threading.Lock()

    def rewrites_for(self, chat: Chat) -> list[Rewrite]:
        """Most chats need no rewrite. Raises `JobFailed` if the template would drop a message even with them."""
        shapes = list(map(_shape_of, chat.messages))
        outline = [shapes, chat.tools, chat.variables]
        key = hashlib.sha256(json.dumps(outline).encode()).digest()
        with self._lock:
            rewrites = self._known.get(key)
        if rewrites is None:
            rewrites = self._choose(_Outline(chat))
            with self._lock:
                self._known[key] = rewrites
        return rewrites

    def render(self, chat: Chat, rewrites: Sequence[Rewrite], now: datetime | None = None) -> str:
        for rewrite in rewrites:
            chat = rewrite(chat)
        messages = history.fit_calls(chat.messages, self._reply_format)
        return self._template.render(messages, chat.tools, variables=chat.variables, now=now)

    def _choose(self, outline: "_Outline") -> list[Rewrite]:
        lost_as_given = self._lost(outline, [])
        if lost_as_given == []:
            return []
        needed = [rewrite for rewrite in self._rewrites if rewrite(outline.chat) != outline.chat]
        lost = self._lost(outline, needed) if needed else lost_as_given
        if lost == []:
            return self._fewest(outline, needed)
        if lost := lost or lost_as_given:
            raise _would_drop(lost[0], outline.chat.messages[lost[0]])
        return needed  # The template raises either way. It will say why when it is given the real chat.

    def _fewest(self, outline: "_Outline", rewrites: list[Rewrite]) -> list[Rewrite]:
        """Leave out each rewrite that the template can do without."""
        kept = rewrites
        for rewrite in reversed(rewrites):
            others = [other for other in kept if other is not rewrite]
            if others and self._lost(outline, others) == []:
                kept = others
        return kept

    def _lost(self, outline: "_Outline", rewrites: Sequence[Rewrite]) -> list[int] | None:
        """The indexes of the messages that the template drops all or part of, or None if it raises."""
        try:
            text = self.render(outline.chat, rewrites)
        except JobFailed:
            return None
        shown = set(_TAG.findall(text))
        return [index for number, index in enumerate(outline.tagged) if str(number) not in shown]


class _Outline:
    """A chat with a numbered tag in place of each text.

    Reasoning gets no tag, and nor does text beside a call, because templates leave those out on purpose.
    """

    def __init__(self, chat: Chat) -> None:
        self.tagged: list[int] = []  # For each tag, the index of its message.
        self.chat = chat._replace(messages=[self._message(*each) for each in enumerate(chat.messages)])

    def _message(self, index: int, message: Message) -> Message:
        def stand_in(text: str) -> str:
            if not text.strip():
                return text[:1]
            return "text" if message.tool_calls else self._new_tag(index)

        fields: dict[str, object] = {"reasoning_content": message.reasoning_content and "reasoning"}
        if isinstance(message.content, str):
            fields["content"] = stand_in(message.content)
        elif message.content:
            fields["content"] = [
                TextPart(type="text", text=stand_in(part.text)) if part.type == "text" else part
                for part in message.content
            ]
        if message.tool_calls:
            fields["tool_calls"] = [self._call(index, call) for call in message.tool_calls]
        return message.model_copy(update=fields)

    def _call(self, index: int, call: ToolCall) -> ToolCall:
        tag = self._new_tag(index)
        arguments = tag if isinstance(call, BrokenCall) else json.dumps({"key": tag})
        return call.model_copy(update={"function": call.function.model_copy(update={"arguments": arguments})})

    def _new_tag(self, index: int) -> str:
        self.tagged.append(index)
        return f"genq{len(self.tagged) - 1}tag"


def _leave_out_effort(chat: Chat) -> Chat:
    """Some templates refuse the efforts "none" and "minimal". With thinking switched off, they need no effort."""
    if chat.variables.get("enable_thinking") is not False:
        return chat
    return chat._replace(
        variables={name: value for name, value in chat.variables.items() if name != "reasoning_effort"}
    )


def _shape_of(message: Message) -> list[object]:
    """All that a message's outline depends on. It is much quicker to make than the outline."""

    def shape_of_text(text: str | None) -> str | None:
        return text and ("blank" if text.isspace() else "text")

    content = message.content
    return [
        message.role,
        message.name,
        message.tool_call_id,
        bool(message.reasoning_content),
        [shape_of_text(part.text) if part.type == "text" else "image" for part in content]
        if isinstance(content, list)
        else shape_of_text(content),
        [(call.id, call.function.name, isinstance(call, BrokenCall)) for call in message.tool_calls or ()],
    ]


def _would_drop(index: int, message: Message) -> JobFailed:
    advice = "Give it a role and a place that the template takes."
    if message.role in ("system", "developer"):
        advice = "Put its text in a system message at the start, or in a user message."
    elif message.tool_calls:
        advice = "It takes no tool_calls" + (", or only one in a message." if len(message.tool_calls) > 1 else ".")
    return JobFailed(
        "unsupported", f"This model's chat template would drop messages[{index}], of role {message.role!r}. {advice}"
    )
