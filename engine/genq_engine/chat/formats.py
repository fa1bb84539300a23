"""Works out how a model marks its reasoning and its tool calls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from genq_engine.chat import response_templates as known
from genq_engine.chat.regions import RegionParser
from genq_engine.chat.response_templates import CONTENT, TOOL_CALLS, mentions
from genq_engine.chat.template import REASONING_NAMES, ChatTemplate
from genq_engine.chat.tool_calls import read_calls
from genq_protocol import JobFailed, Message
from genq_protocol.tools import Tool

_NAME, _ARGUMENTS = "genq_probe", '{"genq_key": "genq_value"}'
_PROBE_SCHEMA = {"type": "object", "properties": {"genq_key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PROBE_SCHEMA}}
_PROBE_CALL = {"id": "genqprobe", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


class CallShape(NamedTuple):
    """A call is these, around its name and then its arguments as JSON."""

    before_name: str
    before_arguments: str
    after: str
    repeats: bool  # Whether one reply can have several.

    def write(self, name: str, arguments: str) -> str:
        return self.before_name + name + self.before_arguments + arguments + self.after


_HERMES_SHAPE = CallShape('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", repeats=True)


@dataclass(frozen=True)
class ReplyFormat:
    response_template: dict[str, Any]
    end_texts: Sequence[str]  # Of the EOS tokens.
    call_shape: CallShape | None = None  # None if its calls cannot be written as a grammar.
    template_writes_calls: bool = False  # Those of earlier turns.

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.response_template["fields"])

    @property
    def thought(self) -> dict[str, Any] | None:
        return next((self.fields[name] for name in REASONING_NAMES if name in self.fields), None)

    @property
    def thought_opener(self) -> str | None:
        """None unless both of a thought's markers are plain text, and so are known the moment they are written."""
        thought = self.thought or {}
        opener = known.THINK if thought == known.THOUGHT else thought.get("open")
        return None if not opener or "close" not in thought else opener if isinstance(opener, str) else opener[0]

    @property
    def calls_tools(self) -> bool:
        return TOOL_CALLS in self.fields

    @property
    def call_ending(self) -> str:
        """The EOS token that is part of a call's closing marker, if there is one. A job's text never includes it."""
        return next((end for end in self.end_texts if mentions(self.fields.get(TOOL_CALLS), end)), "")

    @property
    def has_markers(self) -> bool:
        """Whether a reply needs parsing even with no tools on offer."""
        return any(field for name, field in self.fields.items() if name != TOOL_CALLS)

    @property
    def answer_has_opener(self) -> bool:
        return not self.fields.get(CONTENT, {}).keys().isdisjoint({"open", "open_pattern"})

    def markers_among(self, special_tokens: dict[int, str]) -> set[int]:
        """The special tokens that the parser has to see."""
        fields = self.fields
        return {token_id for token_id, text in special_tokens.items() if mentions(fields, text)}

    def parser(self, prompt: str, tools: Sequence[Tool]) -> RegionParser:
        """With no tools on offer, whatever looks like a call is text."""
        fields = self.fields
        if not tools and not self.answer_has_opener:
            fields.pop(TOOL_CALLS, None)
        return RegionParser(self.response_template | {"fields": fields}, prefix=prompt, tools=[*tools])


def find_format(tokenizer: Any, template: ChatTemplate, end_texts: Sequence[str]) -> ReplyFormat:
    """The checkpoint's own, else the one that can read back a call as the chat template writes it."""
    prompt, written = _write_probe(template, end_texts)

    def with_fields(fields: known.Fields) -> ReplyFormat:
        return ReplyFormat(known.ANCHOR | {"fields": fields}, end_texts)

    if own := getattr(tokenizer, "response_template", None):
        return _with_calls(ReplyFormat(known.for_streaming(own), end_texts), written)
    if "<|channel|>final" in str(tokenizer.chat_template):
        return _with_calls(with_fields(known.HARMONY), written)
    thinks = known.THINK in str(tokenizer.chat_template) or known.THINK in tokenizer.get_added_vocab()
    fields: known.Fields = {CONTENT: {}} | ({REASONING_NAMES[0]: known.THOUGHT} if thinks else {})
    for call in (known.HERMES_CALL, known.LLAMA3_CALL):
        if (found := _with_calls(with_fields(fields | {TOOL_CALLS: call}), written)).call_shape:
            return found
    if _NAME not in written and "<tool_call>" in prompt and '"arguments"' in prompt:  # It only asks for calls.
        return replace(with_fields(fields | {TOOL_CALLS: known.HERMES_CALL}), call_shape=_HERMES_SHAPE)
    return replace(with_fields(fields), template_writes_calls=_NAME in written)


def _write_probe(template: ChatTemplate, end_texts: Sequence[str]) -> tuple[str, str]:
    """A prompt that offers a tool, and the turn that calls it as the model would write it. Either may be empty."""
    asking = [Message(role="user", content="Hi")]
    calling = [*asking, Message.model_validate({"role": "assistant", "tool_calls": [_PROBE_CALL]})]
    prompt = ""
    with suppress(JobFailed):
        for reply in (True, False):  # A prompt may open a thought that a finished turn does not have.
            prompt = template.render(asking, [_PROBE_TOOL], reply=reply)
            if (whole := template.render(calling, [_PROBE_TOOL], reply=False)).startswith(prompt):
                turn = whole.removeprefix(prompt)
                return prompt, min((turn.partition(end)[0] for end in end_texts), key=len, default=turn)
    return prompt, ""


def _with_calls(found: ReplyFormat, written: str) -> ReplyFormat:
    """Learn the shape of a call from the probe's, if this format can read it."""
    parser, shape = found.parser("", [_PROBE_TOOL]), None
    # A call that has closed before the reply ends can be followed by another.
    fed = parser.feed(written + (found.call_ending or "\n"))
    for repeats, events in [(not found.call_ending, fed), (False, parser.finish())]:
        for event in events:
            if event["type"] == "region_close" and event["field"] == TOOL_CALLS:
                with suppress(ValueError):
                    read_calls(event, {_NAME})
                    before_name, _, rest = event["raw"].rstrip().removesuffix(found.call_ending).partition(_NAME)
                    before_arguments, is_json, after = rest.partition(_ARGUMENTS)
                    shape = CallShape(before_name.lstrip("\n"), before_arguments, after, repeats) if is_json else None
    return replace(found, call_shape=shape, template_writes_calls=_NAME in written)
