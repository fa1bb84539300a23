"""The harmony format of gpt-oss: a reply is a series of messages, and each one's header says what it is."""

import re
from collections.abc import Sequence
from typing import Any

from genq_engine.frontend.replies.regions import Events, RegionParser
from genq_engine.frontend.replies.response_templates import CONTENT, JOINED, NAMED_CALL, TOOL_CALLS, anchor_before
from genq_protocol.tools import Tool

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
THOUGHT_OPENER = "<|channel|>analysis<|message|>"
NEXT_MESSAGE = "<|start|>assistant"

_THINKING = "thinking"
_MESSAGE = {"open": "<|message|>", "close": ["<|end|>", "<|return|>", "<|call|>"]}
RESPONSE_TEMPLATE: dict[str, Any] = anchor_before(r"<\|channel\|>[\w ]*(?:<\|message\|>\s*)?") | {
    "fields": {
        _THINKING: _MESSAGE | JOINED,
        CONTENT: _MESSAGE | JOINED,
        TOOL_CALLS: _MESSAGE | {"content": "json", "transform": NAMED_CALL},
    }
}

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_FUNCTION = re.compile(r"\bfunctions\.([^\s<]+)")
_OTHER_RECIPIENT = re.compile(r"to=(?!(?:all|assistant|user)(?![^\s<]))([^\s<]+)")
_HEADER_START = re.compile(r"(?:<\|start\|>(?:assistant)?)?\s*(?:<\|channel\|>\w*\s*)?")


class HarmonyParser(RegionParser):
    """A header has a role, a channel, a recipient and a content type. Any may be missing, and their order varies."""

    def __init__(self, prompt: str, tools: Sequence[Tool], is_constrained: bool) -> None:
        self._is_constrained = is_constrained
        self._header_at = 0
        super().__init__(RESPONSE_TEMPLATE, prompt, tools)

    def finish(self, is_whole: bool) -> Events:
        """Text that the model ended with, and never marked as a message, would otherwise be lost as a header."""
        unmarked = self._buffer[self._header_at :] if is_whole and self.region is None else ""
        events = super().finish(is_whole)
        header = _HEADER_START.match(unmarked)
        if header and (text := unmarked[header.end() :]):
            region = self._region_of(header.group())
            events.append({"type": "region_open", "field": region})
            events.append({"type": "region_chunk", "field": region, "text": text})
        return events

    def _open_explicit(self, events: Events, field: Any, m: Any) -> None:
        header = self._buffer[self._header_at : m.start()]
        recipient = _FUNCTION.search(header) or _OTHER_RECIPIENT.search(header)
        super()._open_explicit(events, self._spec.fields[TOOL_CALLS if recipient else self._region_of(header)], m)
        self._opened_at = m.start() - len(header.removeprefix(NEXT_MESSAGE))
        self._captures = {"name": recipient[1]} if recipient else {}

    def _close_current(self, events: Events) -> None:
        if self.region:
            self._header_at = self._pos
        super()._close_current(events)

    def _region_of(self, header: str) -> str:
        """Whether a message with no recipient is reasoning or answer."""
        channel = _CHANNEL.search(header)
        if not channel or channel[1].startswith("final"):
            return CONTENT
        if channel[1] != "commentary":
            return _THINKING
        # A preamble is meant for the user, but it would spoil an answer that has to fit a constraint.
        is_preamble = "json" not in header
        return _THINKING if is_preamble and self._is_constrained else CONTENT
