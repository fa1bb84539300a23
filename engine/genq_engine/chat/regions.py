"""Splits a reply into regions with transformers' parser, which reads a checkpoint's `response_template`."""

from typing import Any

from transformers.utils.chat_parsing.response_parser import ResponseParser

Events = list[dict[str, Any]]


class RegionParser(ResponseParser):
    """Adds to each `region_close` event the region's `raw` text, and an `error` where the stock parser would raise.

    After raising, the stock parser could not go on, and the text of a broken tool call would be lost.
    """

    _opened_at = 0

    @property
    def region(self) -> str | None:
        return self._current

    def finish(self) -> Events:
        events: Events = []
        self._process(events, eos=True)
        return events

    def _open_explicit(self, events: Events, field: Any, m: Any) -> None:
        self._opened_at = m.start()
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
