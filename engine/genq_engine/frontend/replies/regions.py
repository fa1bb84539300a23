"""Splits a reply into regions with transformers' parser, which reads a checkpoint's `response_template`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.response_parser import ResponseParser

from genq_engine.frontend.replies.quoting import Quoting, can_be_a_string_end
from genq_engine.frontend.replies.response_templates import TOOL_CALLS
from genq_protocol.tools import Tool

Events = list[dict[str, Any]]

_PLAIN_LAST_CHARACTER = re.compile(r"(?:(?<!\\)([^\\.^$*+?{}\[\]|()])|\\(\W))\Z")


class CallSoFar(NamedTuple):
    """A call that is being written, or text that the parser holds back because it may open a region."""

    start: int  # Its place in the reply, which tells one call from the next.
    text: str
    name: str | None = None  # Known if the tool is named in the call's opener.
    body: str | None = None  # What follows the opener. None until the opener is whole.


class RegionParser(ResponseParser):
    """Differs from the stock parser in three ways.

    A call's closing marker does not count inside a string. A `region_close` event has the region's `raw` text and its
    `opener`. And the event has an `error` where the stock parser would raise, and so lose a broken call's text.
    """

    def __init__(self, response_template: dict[str, Any], prompt: str, tools: Sequence[Tool]) -> None:
        self._opened_at = 0
        self._body_at = 0
        self._is_whole = False
        self._quoting = Quoting(response_template["fields"].get(TOOL_CALLS, {}))
        super().__init__(response_template, prefix=prompt, tools=[*tools])

    @property
    def region(self) -> str | None:
        return self._current

    @property
    def is_in_string(self) -> bool:
        if self._current != TOOL_CALLS:
            return False
        return self._quoting.string_around(self._buffer, self._body_at, len(self._buffer)) is not None

    @property
    def call_so_far(self) -> CallSoFar | None:
        if self._current == TOOL_CALLS:
            text, body = self._buffer[self._opened_at :], self._buffer[self._body_at :]
            return CallSoFar(self._opened_at, text, self._captures.get("name"), body)
        if self._current == self._implicit_name and self._pos < len(self._buffer):
            return CallSoFar(self._pos, self._buffer[self._pos :])
        return None

    def finish(self, is_whole: bool) -> Events:
        """`is_whole` says that the model chose to end here."""
        events: Events = []
        self._is_whole = is_whole
        self._process(events, eos=True)
        return events

    def _scan(self, watch: Any, eos: bool) -> tuple[Any, int]:
        """Return the next marker if there is one, and the place from which text has to be held back."""
        position = self._pos
        marker, hold_from = super()._scan(watch, eos)
        while marker and self._current == TOOL_CALLS:
            marker_at = marker[2].start()
            string = self._quoting.string_around(self._buffer, self._body_at, marker_at)
            if string is None:
                break
            end = string[1]
            is_quoted = None if end is None else can_be_a_string_end(self._buffer, end)
            if is_quoted is False or (is_quoted is None and self._is_whole):
                break  # The call lost a quote, and the marker is real.
            if end is None or is_quoted is None:
                marker, hold_from = None, marker_at
            else:
                self._pos = end
                marker, hold_from = super()._scan(watch, eos)
        self._pos = position
        return marker, hold_from

    def _can_grow(self, kind: str, field: Any, m: Any) -> bool:
        """A pattern that ends in a plain character is known at once, so a grammar can start with the next token."""
        is_pattern = (field.open_literals if kind == "open" else field.close_literals) is None
        last = _PLAIN_LAST_CHARACTER.search(m.re.pattern) if is_pattern else None
        if last and m.group().endswith(last[1] or last[2]):
            return False
        return super()._can_grow(kind, field, m)

    def _open_explicit(self, events: Events, field: Any, m: Any) -> None:
        self._opened_at, self._body_at = m.span()
        super()._open_explicit(events, field, m)

    def _close_current(self, events: Events) -> None:
        region, before = self._current, len(events)
        try:
            super()._close_current(events)
        except Exception as error:  # Each content parser fails in its own way.
            events.append({"type": "region_close", "field": region, "error": str(error).partition("\n")[0]})
            self._reset_to_implicit()
        if len(events) > before and region != self._implicit_name:
            events[-1]["raw"] = self._buffer[self._opened_at : self._pos]
            events[-1]["opener"] = self._buffer[self._opened_at : self._body_at]
