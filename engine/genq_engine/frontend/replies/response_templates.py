"""A response template tells transformers' parser a reply's markers. This file builds them, and adapts a model's own."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from genq_engine.frontend.chat.template import REASONING_NAMES

CONTENT, TOOL_CALLS = "content", "tool_calls"
THINK, END_THINK = "<think>", "</think>"

HERMES_CALL = {"open": "<tool_call>", "close": "</tool_call>"}
LLAMA3_CALL = {"open_pattern": r'<\|python_tag\|>|\A\s{0,8}(?=\{\s{0,8}"(?:name|type)")'}
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
GEMMA4_CALL = {
    "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{<]+)",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    "transform": NAMED_CALL,
}
# The parts of a region that is written more than once are joined by a line break.
JOINED = {"repeats": True, "join": "\n"}

# What a marker looks like, whether or not it is one token.
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")

_AT_START = r"\A\s{0,8}"
_ANYWHERE = f"(?:{_AT_START})?"
_PLAIN_PATTERN = re.compile(r"(?:\\[^\w]|[^\\.^$*+?{}\[\]|()])+")


class ThoughtMarkers(NamedTuple):
    opener: str
    closer: str
    opens_anywhere: bool = False  # Otherwise only at the start of a reply, since an answer may quote the opener.

    @property
    def field(self) -> dict[str, Any]:
        lead = _ANYWHERE if self.opens_anywhere else _AT_START
        return {"open_pattern": lead + re.escape(self.opener), "close": self.closer} | JOINED


THINK_TAGS = ThoughtMarkers(THINK, END_THINK)


def anchor(thoughts: Sequence[ThoughtMarkers]) -> dict[str, str]:
    """A reply starts where the prompt ends, or at a thought that ends the prompt."""
    begun = [rf"{re.escape(thought.opener)}\s*(?:{re.escape(thought.closer)}\s*)?" for thought in thoughts]
    return anchor_before("|".join(begun))


def anchor_before(prompt_ending: str) -> dict[str, str]:
    """The parser reads the end of the prompt too, if it matches this pattern."""
    return {"start_anchor_pattern": rf"\A.*?(?=(?:{prompt_ending})?\Z)"}


def for_streaming(own: dict[str, Any]) -> dict[str, Any]:
    """Templates are often written for whole replies. These changes let a marker be known as soon as it is written."""
    fields = {name: _with_plain_close(field) for name, field in own["fields"].items()}
    for name in REASONING_NAMES:
        if fields.get(name, {}).get("close") == END_THINK:  # Some open a thought by looking ahead for its end.
            return anchor([THINK_TAGS]) | {"fields": fields | {name: THINK_TAGS.field}}
    return own | {"fields": fields}


def plain_opener(field: dict[str, Any]) -> str | None:
    """The text that opens a region, unless only a pattern can describe it."""
    if opener := field.get("open"):
        return str(opener if isinstance(opener, str) else opener[0])
    return _plain_text(field.get("open_pattern", "").removeprefix(_ANYWHERE).removeprefix(_AT_START))


def mentions(part: Any, text: str) -> bool:
    """Whether a marker or a pattern in this part of a response template has the text."""
    return text in spelt_out(part)


def spelt_out(part: Any) -> str:
    """A part of a response template as text, without the escapes and the names of groups in its patterns."""
    return re.sub(r"\\|\?P<\w+>", "", json.dumps(part, ensure_ascii=False))


def _with_plain_close(field: dict[str, Any]) -> dict[str, Any]:
    """The parser waits for the next token after a pattern, in case the match grows, but not after plain text."""
    closer = _plain_text(field.get("close_pattern", "").removesuffix(r"\s*"))
    if closer is None:
        return field
    others = {key: value for key, value in field.items() if key != "close_pattern"}
    return others | {"close": closer}


def _plain_text(pattern: str) -> str | None:
    return re.sub(r"(?s)\\(.)", r"\1", pattern) if _PLAIN_PATTERN.fullmatch(pattern) else None
