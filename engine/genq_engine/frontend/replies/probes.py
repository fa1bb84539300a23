"""Has a chat template write made-up turns, to see how its model marks reasoning and tool calls."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from genq_engine.frontend.chat.template import ChatTemplate
from genq_protocol import JobFailed, Message

NAME, THOUGHT, ANSWER = "genq_probe", "genq_thought", "genq_answer"
ARGUMENTS = {"genq_a": "genq_text", "genq_b": 7101, "genq_c": 7102}

_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A key."}
    for key, value in ARGUMENTS.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
TOOL = {"type": "function", "function": {"name": NAME, "description": "A probe.", "parameters": _SCHEMA}}

_QUESTION = Message(role="user", content="Hi")
_ANY_TIME = datetime(2025, 1, 1, tzinfo=UTC)  # Renderings are compared, so the template's clock must stand still.


class Probes:
    """Each method returns an empty text if the template refuses the chat."""

    def __init__(self, template: ChatTemplate, end_texts: Sequence[str]) -> None:
        self._template = template
        self._end_texts = end_texts

    def prompt(self, tools: Sequence[dict[str, Any]] = (), think: bool | None = None) -> str:
        return self._render([_QUESTION], tools, think, reply=True)

    def plain_chat(self) -> str:
        """A system message if the template takes one, a question and an answer."""
        chat = [_QUESTION, Message(role="assistant", content=ANSWER)]
        return self._render([Message(role="system", content="Hi"), *chat]) or self._render(chat)

    def thinking_chats(self) -> list[str]:
        """Chats whose last turn has reasoning. Some templates keep it only before a call."""
        turn = {"role": "assistant", "reasoning_content": THOUGHT}
        turns = [turn | {"content": ANSWER}, turn | {"tool_calls": _calls([ARGUMENTS])}]
        return [self._render([_QUESTION, Message.model_validate(each)], think=True) for each in turns]

    def calling_turn(self, *arguments: dict[str, Any]) -> str:
        """A turn with one call for each of `arguments`, as the model would write it."""
        turn = Message.model_validate({"role": "assistant", "tool_calls": _calls(arguments)})
        whole = self._render([_QUESTION, turn], [TOOL])
        for reply in (True, False):  # A prompt may open a thought that a finished turn does not have.
            prompt = self._render([_QUESTION], [TOOL], reply=reply)
            if prompt and whole.startswith(prompt):
                written = whole.removeprefix(prompt)
                return min((written.partition(end)[0] for end in self._end_texts), key=len, default=written)
        return ""

    def _render(
        self, chat: list[Message], tools: Sequence[dict[str, Any]] = (), think: bool | None = None, reply: bool = False
    ) -> str:
        with suppress(JobFailed):
            return self._template.render(chat, tools, think, reply=reply, now=_ANY_TIME)
        return ""


def _calls(arguments: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"id": "genqprobe", "function": {"name": NAME, "arguments": each}} for each in arguments]
