"""Response templates, which tell transformers' parser a reply's markers: ours, and a checkpoint's own made ready."""

import json
import re
from typing import Any

from genq_engine.chat.template import REASONING_NAMES

Fields = dict[str, Any]

CONTENT, TOOL_CALLS = "content", "tool_calls"
THINK, END_THINK = "<think>", "</think>"

# A reply starts where the prompt ends, or at a thought that ends the prompt.
ANCHOR = {"start_anchor_pattern": r"\A.*?(?=(?:<think>\s*(?:</think>\s*)?)?\Z)"}
THOUGHT = {"open_pattern": r"\A\s{0,8}" + THINK, "close": END_THINK}
HERMES_CALL = {"open": "<tool_call>", "close": "</tool_call>"}
LLAMA3_CALL = {"open_pattern": r'<\|python_tag\|>|\A\s{0,8}(?=\{\s{0,8}"(?:name|type)")'}
HARMONY: Fields = {  # gpt-oss. What it says before a call, on the commentary channel, counts as reasoning.
    "thinking": {"open": ["<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"], "close": "<|end|>"},
    CONTENT: {"open": "<|channel|>final<|message|>", "close": "<|end|>"},
    TOOL_CALLS: {
        "open_pattern": r" ?to=functions\.(?P<name>[^\s<]+).{0,60}?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": {"name": "{name}", "arguments": "{content}"},
    },
}

_PLAIN_PATTERN = re.compile(r"(?:\\[^\w\s]|[^\\.^$*+?{}\[\]|()])+")


def for_streaming(own: dict[str, Any]) -> dict[str, Any]:
    """Templates are often written for whole replies. These changes let a marker be known as soon as it is written."""
    fields = {name: _with_plain_close(field) for name, field in own["fields"].items()}
    for name in REASONING_NAMES:
        if fields.get(name, {}).get("close") == END_THINK:  # Some open a thought by looking ahead for its end.
            return ANCHOR | {"fields": fields | {name: THOUGHT}}
    return own | {"fields": fields}


def mentions(part: Any, text: str) -> bool:
    return text in json.dumps(part, ensure_ascii=False).replace("\\", "")


def _with_plain_close(field: dict[str, Any]) -> dict[str, Any]:
    """The parser waits for the next token after a pattern, in case the match grows, but not after plain text."""
    pattern = field.get("close_pattern", "").removesuffix(r"\s*")
    if not _PLAIN_PATTERN.fullmatch(pattern):
        return field
    others = {key: value for key, value in field.items() if key != "close_pattern"}
    return others | {"close": re.sub(r"\\(.)", r"\1", pattern)}
