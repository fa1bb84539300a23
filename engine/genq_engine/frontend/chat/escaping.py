"""Breaks up whatever in a caller's text could become a control token, so that the template's own can be told apart.

A random number is put beside each character with which a marker begins or ends. Then no joining, trimming or
replacing by the template can make a marker of the caller's text. Digits come through JSON and changes of case intact.
"""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from genq_engine.frontend.chat.control_tokens import ControlTokens
from genq_engine.frontend.chat.template import Chat, arguments_of
from genq_protocol import JobFailed, Message, ToolCall
from genq_protocol.limits import MAX_PROMPT_IDS
from genq_protocol.tools import BrokenCall

_DIGITS = 12
_TEXT_FIELDS = ("role", "name", "reasoning_content", "tool_call_id")
_MOST_EDGES = MAX_PROMPT_IDS  # Each one is escaped, which makes the text longer.


class Escaper:
    """Escapes one chat, and takes the escapes out of its rendering again."""

    def __init__(self, chat: Chat, control: ControlTokens) -> None:
        self._chat = chat
        self._control = control
        self._before = self._after = ""  # The escapes on either side of a character.
        self.found_marker = False  # Set by `escaped` if the caller's text has a whole marker.
        texts = list(_texts_in(chat))
        joined = "\0".join(texts)
        self._edges = [edge for edge in control.edges if edge in joined]
        self.is_needed = bool(self._edges or any(map(control.is_name, texts)) or control.word_pattern.search(joined))
        if sum(map(joined.count, self._edges)) > _MOST_EDGES:
            raise JobFailed("prompt_too_long", f"The prompt is too long: it has more than {_MOST_EDGES} brackets.")

    def escaped(self) -> Chat:
        self._before, self._after = _new_escape(), _new_escape()
        messages, tools, variables = self._chat
        escaped_variables = {name: self._json(value) for name, value in variables.items()}
        return Chat(list(map(self._message, messages)), self._json(tools), escaped_variables)

    def restore(self, text: str) -> str:
        return text.replace(self._before, "").replace(self._after, "")

    def split(self, rendered: str) -> list[str]:
        """Split the escaped chat's rendering into alternating text and template markers, with text first and last."""
        segments, start = [], 0
        for marker in self._control.pattern.finditer(rendered):
            # A marker of one character cannot be broken up. It is the caller's if an escape follows it.
            if len(marker[0]) > 1 or not rendered.startswith(self._after, marker.end()):
                segments += [self.restore(rendered[start : marker.start()]), marker[0]]
                start = marker.end()
        return [*segments, self.restore(rendered[start:])]

    def _message(self, message: Message) -> Message:
        in_content = self._reply if message.role == "assistant" else self._text
        fields = {name: self._json(getattr(message, name)) for name in _TEXT_FIELDS}
        if isinstance(message.content, str):
            fields["content"] = in_content(message.content)
        elif message.content:
            fields["content"] = [
                part.model_copy(update={"text": in_content(part.text)}) if part.type == "text" else part
                for part in message.content
            ]
        if message.tool_calls:
            fields["tool_calls"] = list(map(self._call, message.tool_calls))
        return message.model_copy(update=fields)

    def _call(self, call: ToolCall) -> ToolCall:
        arguments = self._json(arguments_of(call))
        written = arguments if isinstance(call, BrokenCall) else json.dumps(arguments, ensure_ascii=False)
        function = call.function.model_copy(update={"name": self._text(call.function.name), "arguments": written})
        return call.model_copy(update={"id": self._text(call.id), "function": function})

    def _reply(self, text: str) -> str:
        """An earlier reply keeps the markers of its thoughts and calls. Templates look for them there."""
        segments = self._control.reply_pattern.split(text)
        segments[::2] = map(self._text, segments[::2])
        return "".join(segments)

    def _json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self._json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._json, value))
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        control, before, after = self._control, self._before, self._after
        if control.is_keyword(text):
            return text
        self.found_marker = self.found_marker or bool(control.pattern.search(text))
        if control.is_name(text):
            name = text.strip()
            text = text.replace(name, name[0] + after + name[1:])
        text = control.word_pattern.sub(lambda word: word[0][0] + after + word[0][1:], text)
        for edge in self._edges:
            text = text.replace(edge, before + edge + after)
        return text


def _new_escape() -> str:
    return f"{secrets.randbelow(10**_DIGITS):0{_DIGITS}}"


def _texts_in(chat: Chat) -> Iterator[str]:
    yield from _strings_in([*chat.tools, *chat.variables.values()])
    for message in chat.messages:
        yield from filter(None, (getattr(message, name) for name in _TEXT_FIELDS))
        if isinstance(message.content, str):
            yield message.content
        else:
            yield from (part.text for part in message.content or () if part.type == "text")
        for call in message.tool_calls or ():
            yield from _strings_in([call.id, call.function.name, arguments_of(call)])


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        children = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for child in children:
            yield from _strings_in(child)
