"""Finds the strings in a tool call's text, inside which a marker is only text."""

import re
from typing import Any

_QUOTES = {"text": '"', "json": '"', "python-call-list": "\"'"}  # By the parser of a call's content.
_NEXT_CHARACTER = re.compile(r"\s*(.?)", re.DOTALL)
_MAY_FOLLOW_A_STRING = ",:}])"


class Quoting:
    def __init__(self, call_field: dict[str, Any]) -> None:
        delimiters = call_field.get("content_args", {}).get("string_delims", [])
        quotes = _QUOTES.get(call_field.get("content", "text"), "")
        starts = [re.escape(opener) for opener, _ in delimiters] + list(quotes)
        strings = [f"{re.escape(opener)}.*?{re.escape(closer)}" for opener, closer in delimiters]
        strings += [rf"{quote}(?:[^{quote}\\]++|\\.)*+{quote}" for quote in quotes]
        never = "(?!)"
        self._start = re.compile("|".join(starts) or never)
        self._string = re.compile("|".join(strings) or never, re.DOTALL)

    def string_around(self, text: str, call_start: int, place: int) -> tuple[int, int | None] | None:
        """The start and end of the string that `place` is in, if any. The end is None while the string is open."""
        position = call_start
        while start := self._start.search(text, position, place):
            string = self._string.match(text, start.start())
            if not string:
                return start.start(), None
            if string.end() > place:
                return string.span()
            position = string.end()
        return None


def can_be_a_string_end(text: str, end: int) -> bool | None:
    """False means that an earlier quote is missing, so this one opens a string. None means that it is too soon."""
    following = _NEXT_CHARACTER.match(text, end)
    return following[1] in _MAY_FOLLOW_A_STRING if following and following[1] else None
