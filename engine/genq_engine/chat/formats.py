"""Works out how a model marks its reasoning and its tool calls."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from genq_engine.chat.regions import RegionParser
from genq_engine.chat.template import REASONING_NAMES, ChatTemplate
from genq_engine.chat.tool_calls import read_calls
from genq_protocol import JobFailed, Message
from genq_protocol.tools import Tool

CONTENT, TOOL_CALLS = "content", "tool_calls"

# For checkpoints with no response template. A reply starts where the prompt ends, or at a thought that ends it.
_ANCHOR = r"\A.*?(?=(?:<think>\s*(?:</think>\s*)?)?\Z)"
_THINK = "<think>"
_THOUGHT = {"open_pattern": r"\A\s{0,8}" + _THINK, "close": "</think>"}
_HERMES_CALL = {"open": "<tool_call>", "close": "</tool_call>"}
_LLAMA3_CALL = {"open_pattern": r'<\|python_tag\|>|\A\s{0,8}(?=\{\s{0,8}"(?:name|type)")'}

_NAME, _ARGUMENTS = "genq_probe", '{"genq_key": "genq_value"}'
_PROBE_SCHEMA = {"type": "object", "properties": {"genq_key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PROBE_SCHEMA}}
_PROBE_CALL = {"id": "genqprobe", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


class CallShape(NamedTuple):
    """A call is these, around its name and then its arguments as JSON."""

    before_name: str
    before_arguments: str
    after: str
    repeats: bool


@dataclass(frozen=True)
class ReplyFormat:
    response_template: dict[str, Any]
    thought_opener: str | None = None  # None if the model does not think, or only a pattern is known.
    call_shape: CallShape | None = None  # None if its calls cannot be written as a grammar.

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.response_template["fields"])

    @property
    def thinks(self) -> bool:
        return not self.fields.keys().isdisjoint(REASONING_NAMES)

    @property
    def calls_tools(self) -> bool:
        return TOOL_CALLS in self.fields

    @property
    def has_markers(self) -> bool:
        """Whether a reply needs parsing even with no tools on offer."""
        return any(field for name, field in self.fields.items() if name != TOOL_CALLS)

    @property
    def answer_has_opener(self) -> bool:
        return not self.fields.get(CONTENT, {}).keys().isdisjoint({"open", "open_pattern"})

    def markers_among(self, special_tokens: dict[int, str]) -> set[int]:
        """The special tokens that the parser has to see."""
        spelt_out = json.dumps(self.fields, ensure_ascii=False).replace("\\", "")
        return {token_id for token_id, text in special_tokens.items() if text in spelt_out}

    def parser(self, prompt: str, tools: Sequence[Tool]) -> RegionParser:
        """With no tools on offer, whatever looks like a call is text."""
        fields = self.fields
        if not tools and not self.answer_has_opener:
            fields.pop(TOOL_CALLS, None)
        return RegionParser(self.response_template | {"fields": fields}, prefix=prompt, tools=[*tools])


def find_format(tokenizer: Any, template: ChatTemplate, end_texts: Iterable[str]) -> ReplyFormat:
    """The checkpoint's own, else the one that can read back a call as the chat template writes it."""
    written = _write_probe_call(template, end_texts)
    if own := getattr(tokenizer, "response_template", None):
        openers = [own["fields"][name].get("open") for name in REASONING_NAMES if name in own["fields"]]
        opener = next((text if isinstance(text, str) else text[0] for text in openers if text), None)
        found = ReplyFormat(own, opener)
        return replace(found, call_shape=_shape_of(_find_call(found, written)))
    thinks = _THINK in str(tokenizer.chat_template) or _THINK in tokenizer.get_added_vocab()
    fields: dict[str, Any] = {CONTENT: {}} | ({REASONING_NAMES[0]: _THOUGHT} if thinks else {})
    for call in (_HERMES_CALL, _LLAMA3_CALL):
        found = _built_in(fields | {TOOL_CALLS: call}, thinks)
        if probe := _find_call(found, written):
            return replace(found, call_shape=_shape_of(probe))
    return _built_in(fields, thinks)


def _built_in(fields: dict[str, Any], thinks: bool) -> ReplyFormat:
    return ReplyFormat({"start_anchor_pattern": _ANCHOR, "fields": fields}, _THINK if thinks else None)


def _write_probe_call(template: ChatTemplate, end_texts: Iterable[str]) -> str:
    """The assistant's turn, as the model would write it. Empty if the template takes no tools."""
    asking = [Message(role="user", content="Hi")]
    calling = [*asking, Message.model_validate({"role": "assistant", "tool_calls": [_PROBE_CALL]})]
    with suppress(JobFailed):
        whole = template.render(calling, [_PROBE_TOOL], reply=False)
        for reply in (True, False):  # A prompt may open a thought that a finished turn does not have.
            if whole.startswith(prompt := template.render(asking, [_PROBE_TOOL], reply=reply)):
                turn = whole.removeprefix(prompt)
                return min((turn.partition(end)[0] for end in end_texts), key=len, default=turn)
    return ""


def _find_call(reply_format: ReplyFormat, written: str) -> tuple[str, bool] | None:
    """The probe's call with its markers, and whether it ends with one, so that another could follow."""
    parser = reply_format.parser("", [_PROBE_TOOL])
    for is_closed, events in [(True, parser.feed(written + "\n")), (False, parser.finish())]:
        for event in events:
            if event["type"] == "region_close" and event["field"] == TOOL_CALLS:
                with suppress(ValueError):
                    read_calls(event, {_NAME})
                    return event["raw"].strip(), is_closed
    return None


def _shape_of(probe: tuple[str, bool] | None) -> CallShape | None:
    text, repeats = probe or ("", False)
    before_name, _, rest = text.partition(_NAME)
    before_arguments, found, after = rest.partition(_ARGUMENTS)
    return CallShape(before_name, before_arguments, after, repeats) if found else None
