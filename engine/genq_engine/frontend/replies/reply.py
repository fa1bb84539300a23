"""Sorts a reply's text, as it is written, into reasoning, answer and tool calls."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from genq_engine.frontend.chat.template import REASONING_NAMES
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_engine.frontend.replies.regions import CallSoFar
from genq_engine.frontend.replies.response_templates import CONTENT, TOOL_CALLS
from genq_engine.frontend.replies.tool_calls import read_calls
from genq_engine.frontend.text.token_text import TokenRole
from genq_engine.interface import Piece, Text
from genq_protocol import FailedCall
from genq_protocol.tools import Tool, is_strict, tool_name

_Kind = Literal["reasoning", "content"]


class Reply:
    """Parses one reply. Line breaks next to a marker count as part of the marker, and are dropped with it."""

    def __init__(
        self, reply_format: ReplyFormat, prompt: str, tools: Sequence[Tool], is_constrained: bool = False
    ) -> None:
        """`tools` are those that may be called. `is_constrained` says that the answer has to fit a constraint."""
        self.format = reply_format
        self._parser = reply_format.parser(prompt, tools, is_constrained)
        self._tool_names = set(map(tool_name, tools))
        self._strict_names = {tool_name(tool) for tool in tools if is_strict(tool)}
        self.has_thought = any(event["field"] in REASONING_NAMES for event in self._parser.initial_events)
        self.has_called = False
        self._after_marker = self.has_thought
        self._role: TokenRole = "marked"
        self._undecided = ""
        self._held = ""  # Line breaks that a marker may yet follow.
        self._call_had_grammar = False
        self._kinds_written: set[_Kind] = set()
        self._joiner = ""  # Goes between the open region's text and an earlier region of the same kind.

    @property
    def is_thinking(self) -> bool:
        return self._parser.region in REASONING_NAMES

    @property
    def is_in_answer(self) -> bool:
        return self._parser.region == CONTENT

    @property
    def is_calling(self) -> bool:
        return self._parser.region == TOOL_CALLS

    @property
    def is_in_string(self) -> bool:
        """Whether the text so far ends inside a string of a call's arguments."""
        return self._parser.is_in_string

    @property
    def call_so_far(self) -> CallSoFar | None:
        return self._parser.call_so_far

    def push(self, text: str, role: TokenRole = "marked") -> list[Piece]:
        self._role = role
        text, self._undecided = self._undecided + text, ""
        if role == "undecided":
            self._undecided = text
            return []
        if role == "answer":
            return [Text("content", text)]
        self._call_had_grammar |= role == "call"
        return [piece for event in self._parser.feed(text) for piece in self._sort(event, is_whole=True)]

    def finish(self, is_whole: bool, stop: str = "") -> list[Piece]:
        """`is_whole` says that the model chose to end here. If not, an open call may lack some of its arguments.

        `stop` is the stop string or the stop token that ended the job.
        """
        if self._role in ("answer", "undecided"):
            return [Text("content", self._undecided)]
        is_interrupted = bool(stop) and not stop.endswith(tuple(self.format.end_texts))
        if is_interrupted and self.format.cuts_call_short(stop):
            is_whole = False
        ending = self.format.call_ending if is_whole and self.is_calling else ""
        events = self._parser.feed(ending) + self._parser.finish(is_whole and not is_interrupted)
        return [piece for event in events for piece in self._sort(event, is_whole)] + self._release_held()

    def _sort(self, event: dict[str, Any], is_whole: bool) -> Iterator[Piece]:
        field = event["field"]
        if field == CONTENT:
            if event["type"] == "region_open" and self.format.answer_has_opener:
                self._open(field, "content")
            yield from self._text("content", event.get("text", ""), hold=bool(self._tool_names))
        elif field in REASONING_NAMES:
            self.has_thought = True
            if event["type"] == "region_chunk":
                yield from self._text("reasoning", event["text"], hold=True)
            else:
                self._held, self._joiner, self._after_marker = "", "", True
            if event["type"] == "region_open":
                self._open(field, "reasoning")
        elif field == TOOL_CALLS and event["type"] == "region_close":
            yield from self._calls(event, is_whole)

    def _open(self, field: str, kind: _Kind) -> None:
        self._joiner = self.format.fields[field].get("join", "") if kind in self._kinds_written else ""
        if self._joiner:
            self._held = ""

    def _text(self, kind: _Kind, text: str, hold: bool) -> Iterator[Piece]:
        text = self._held + (text.lstrip("\n") if self._after_marker else text)
        self._after_marker &= not text
        released = text.rstrip("\n") if hold else text
        self._held = text[len(released) :]
        if released:
            joiner, self._joiner = self._joiner, ""
            self._kinds_written.add(kind)
            yield Text(kind, joiner + released)

    def _calls(self, event: dict[str, Any], is_whole: bool) -> list[Piece]:
        had_grammar, self._call_had_grammar = self._call_had_grammar, False
        try:
            if not is_whole:
                raise ValueError("the job ended before the call did")
            calls = read_calls(event, self._tool_names)
            if not had_grammar and any(call.function.name in self._strict_names for call in calls):
                raise ValueError("the tool is strict, and the call is not in a form that can be held to its schema")
        except ValueError as error:
            self._after_marker = False
            text = event["raw"].removesuffix(self.format.call_ending)
            return [*self._release_held(), FailedCall(text=text, reason=str(error))]
        self.has_called = True
        self._held, self._after_marker = "", True
        return list(calls)

    def _release_held(self) -> list[Piece]:
        return list(self._text("content", "", hold=False))
