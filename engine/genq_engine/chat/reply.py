"""Sorts a reply's text, as it is written, into reasoning, answer and tool calls."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from genq_engine.chat.formats import ReplyFormat
from genq_engine.chat.response_templates import CONTENT, TOOL_CALLS
from genq_engine.chat.template import REASONING_NAMES
from genq_engine.chat.tool_calls import read_calls
from genq_engine.text.pieces import Piece, Text
from genq_protocol import FailedCall
from genq_protocol.tools import Tool, tool_name


class Reply:
    """The line breaks that set a marker off from its neighbours belong to the marker, and are dropped with it."""

    def __init__(self, reply_format: ReplyFormat, prompt: str, tools: Sequence[Tool]) -> None:
        self.format = reply_format
        # A constraint knows better than any marker what the next text is, or that it cannot yet be told.
        self.next_text: Literal["marked", "answer", "undecided"] = "marked"
        self._undecided = ""
        self._parser = reply_format.parser(prompt, tools)
        self._tool_names = set(map(tool_name, tools))
        self.has_thought = any(event["field"] in REASONING_NAMES for event in self._parser.initial_events)
        self._after_marker = self.has_thought
        self._held = ""  # Line breaks that a marker may yet follow.

    @property
    def is_thinking(self) -> bool:
        return self._parser.region in REASONING_NAMES

    @property
    def is_in_answer(self) -> bool:
        return self._parser.region == CONTENT

    @property
    def is_calling(self) -> bool:
        return self._parser.region == TOOL_CALLS

    def push(self, text: str) -> list[Piece]:
        text, self._undecided = self._undecided + text, ""
        if self.next_text == "undecided":
            self._undecided = text
            return []
        if self.next_text == "answer":
            return [Text("content", text)]
        return [piece for event in self._parser.feed(text) for piece in self._sort(event, is_whole=True)]

    def finish(self, is_whole: bool) -> list[Piece]:
        """`is_whole` says that the model chose to end here. If not, an open call may lack some of its arguments."""
        if self.next_text != "marked":
            return [Text("content", self._undecided)]
        ending = self.format.call_ending if is_whole and self.is_calling else ""
        events = self._parser.feed(ending) + self._parser.finish()
        return [piece for event in events for piece in self._sort(event, is_whole)] + self._release_held()

    def _sort(self, event: dict[str, Any], is_whole: bool) -> Iterator[Piece]:
        field = event["field"]
        if field == CONTENT:
            yield from self._text("content", event.get("text", ""), hold=bool(self._tool_names))
        elif field in REASONING_NAMES:
            self.has_thought = True
            if event["type"] == "region_chunk":
                yield from self._text("reasoning", event["text"], hold=True)
            else:
                self._held, self._after_marker = "", True
        elif field == TOOL_CALLS and event["type"] == "region_close":
            yield from self._calls(event, is_whole)

    def _text(self, kind: Literal["reasoning", "content"], text: str, hold: bool) -> Iterator[Piece]:
        text = self._held + (text.lstrip("\n") if self._after_marker else text)
        self._after_marker &= not text
        released = text.rstrip("\n") if hold else text
        self._held = text[len(released) :]
        if released:
            yield Text(kind, released)

    def _calls(self, event: dict[str, Any], is_whole: bool) -> list[Piece]:
        try:
            if not is_whole:
                raise ValueError("the job ended before the call did")
            calls = read_calls(event, self._tool_names)
        except ValueError as error:
            self._after_marker = False
            text = event["raw"].removesuffix(self.format.call_ending)
            return [*self._release_held(), FailedCall(text=text, reason=str(error))]
        self._held, self._after_marker = "", True
        return list(calls)

    def _release_held(self) -> list[Piece]:
        return list(self._text("content", "", hold=False))
