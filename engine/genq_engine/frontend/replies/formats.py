"""Works out how a model marks its reasoning and its tool calls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from genq_engine.frontend.chat.template import REASONING_NAMES, ChatTemplate
from genq_engine.frontend.replies import harmony, probes
from genq_engine.frontend.replies import response_templates as known
from genq_engine.frontend.replies.argument_types import typed_for_parser
from genq_engine.frontend.replies.call_shapes import CallShape, KeyValueSyntax, ReadBack, learn_shape
from genq_engine.frontend.replies.regions import RegionParser
from genq_engine.frontend.replies.response_templates import CONTENT, TOOL_CALLS, mentions
from genq_engine.frontend.replies.thoughts import UnknownMarkers, find_thoughts, find_unknown_markers
from genq_engine.frontend.replies.tool_calls import read_calls
from genq_protocol.tools import Tool, is_strict

_HERMES_SHAPE = CallShape('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", repeats=True)
_GEMMA4_PAIRS = KeyValueSyntax(':<|"|>', '<|"|>', ":", ",", without_arguments="{}<tool_call|>")
_GEMMA4_SHAPE = CallShape("<|tool_call>call:", "{", "}<tool_call|>", repeats=True, pairs=_GEMMA4_PAIRS, opener_tail="")
_UNTYPED_CONTENT = ("xml-inline", "kv-lines")


@dataclass(frozen=True)
class ReplyFormat:
    response_template: dict[str, Any]
    end_texts: Sequence[str]  # The text of each EOS token.
    call_shape: CallShape | None = None  # None if its calls cannot be written as a grammar.
    template_writes_calls: bool = False  # Whether the chat template renders the calls of earlier turns.
    unknown_markers: UnknownMarkers | None = None  # None if every special token is accounted for.

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self.response_template["fields"])

    @property
    def is_harmony(self) -> bool:
        return self.response_template is harmony.RESPONSE_TEMPLATE

    @property
    def thought(self) -> dict[str, Any] | None:
        return next((self.fields[name] for name in REASONING_NAMES if name in self.fields), None)

    @property
    def thought_opener(self) -> str | None:
        """None unless both markers of a thought are plain text. Only those are recognised as soon as they end."""
        if self.is_harmony:
            return harmony.THOUGHT_OPENER
        return known.plain_opener(self.thought) if self.thought and "close" in self.thought else None

    @property
    def after_thought(self) -> str:
        """What the model usually writes between a thought and what follows."""
        return harmony.NEXT_MESSAGE if self.is_harmony else "\n\n"

    @property
    def calls_tools(self) -> bool:
        return TOOL_CALLS in self.fields

    @property
    def call_field(self) -> dict[str, Any]:
        return dict(self.fields.get(TOOL_CALLS, {}))

    @property
    def has_untyped_arguments(self) -> bool:
        """Whether values are written as bare text, so that only the tool's schema tells 5 from "5"."""
        return self.call_field.get("content") in _UNTYPED_CONTENT

    @property
    def call_ending(self) -> str:
        """The EOS token that is part of a call's closing marker, if there is one. A job's text never includes it."""
        return next((end for end in self.end_texts if mentions(self.call_field, end)), "")

    @property
    def has_markers(self) -> bool:
        """Whether a reply needs parsing even with no tools on offer."""
        return any(field for name, field in self.fields.items() if name != TOOL_CALLS)

    @property
    def answer_has_opener(self) -> bool:
        return not self.fields.get(CONTENT, {}).keys().isdisjoint({"open", "open_pattern"})

    @property
    def tags(self) -> set[str]:
        """The markers that may be tokens of their own."""
        return set(known.TAG.findall(self._markers))

    @cached_property
    def _markers(self) -> str:
        return known.spelt_out([self.fields, harmony.MARKERS if self.is_harmony else ()])

    def is_marker(self, text: str) -> bool:
        """Whether the parser looks for this text."""
        return text in self._markers

    def markers_among(self, tokens: dict[int, str]) -> set[int]:
        """The tokens that the parser has to see."""
        return {token_id for token_id, text in tokens.items() if self.is_marker(text)}

    def cuts_call_short(self, stop: str) -> bool:
        """Whether a call that ends at this stop may lack arguments, with no broken syntax to show it."""
        closers = [self.call_field.get("close"), self.call_field.get("close_pattern")]
        return self.has_untyped_arguments and not any(mentions(closers, tag) for tag in known.TAG.findall(stop))

    def parser(self, prompt: str, tools: Sequence[Tool], is_constrained: bool = False) -> RegionParser:
        """With no tools on offer, whatever looks like a call is text."""
        if self.is_harmony:
            return harmony.HarmonyParser(prompt, tools, is_constrained)
        fields = self.fields
        if not tools and not self.answer_has_opener:
            fields.pop(TOOL_CALLS, None)
        elif self.has_untyped_arguments and any(map(is_strict, tools)):
            fields[TOOL_CALLS], tools = typed_for_parser(self.call_field, tools)
        return RegionParser(self.response_template | {"fields": fields}, prompt, tools)

    def read_back(self, turn: str) -> ReadBack | None:
        """The first region of a made-up turn that this format reads as calls."""
        parser = self.parser("", [probes.TOOL])
        fed = parser.feed(turn + (self.call_ending or "\n"))
        for has_closed, events in [(not self.call_ending, fed), (False, parser.finish(is_whole=True))]:
            for event in events:
                if event["type"] == "region_close" and event["field"] == TOOL_CALLS:
                    with suppress(ValueError):
                        read_calls(event, {probes.NAME})
                        text = event["raw"].rstrip().removesuffix(self.call_ending)
                        return ReadBack(text, event["opener"], has_closed)
        return None


def find_format(tokenizer: Any, template: ChatTemplate, end_texts: Sequence[str], model_type: str) -> ReplyFormat:
    """Use the checkpoint's response template if it has one. Otherwise infer one from its chat template and tokens."""
    probing = probes.Probes(template, end_texts)
    calling_turn = probing.calling_turn(probes.ARGUMENTS)
    found = ReplyFormat(_response_template(tokenizer, probing, model_type), end_texts)
    if found.is_harmony or getattr(tokenizer, "response_template", None):
        found = replace(found, call_shape=learn_shape(probing, found.read_back))
    else:
        found = _with_known_calls(found, tokenizer, probing, calling_turn)
    if not found.answer_has_opener and (unknown := find_unknown_markers(tokenizer, probing)).openers:
        found = replace(found, unknown_markers=unknown)
    return replace(found, template_writes_calls=probes.NAME in calling_turn)


def _response_template(tokenizer: Any, probing: probes.Probes, model_type: str) -> dict[str, Any]:
    """An inferred response template has no field for calls yet. `_with_known_calls` adds it."""
    is_gpt_oss = model_type == "gpt_oss" and "<|channel|>" in tokenizer.get_added_vocab()
    if is_gpt_oss or "<|channel|>final" in str(tokenizer.chat_template):
        return harmony.RESPONSE_TEMPLATE  # A response template can list only some of the forms that a header takes.
    thoughts = find_thoughts(tokenizer, probing, model_type)[: len(REASONING_NAMES)]
    fields = {name: thought.field for name, thought in zip(REASONING_NAMES, thoughts, strict=False)}
    if not (own := getattr(tokenizer, "response_template", None)):
        return known.anchor(thoughts) | {"fields": {CONTENT: {}} | fields}
    own = known.for_streaming(own)
    has_thought = not own["fields"].keys().isdisjoint(REASONING_NAMES)
    return own if has_thought else own | {"fields": own["fields"] | fields}


def _with_known_calls(found: ReplyFormat, tokenizer: Any, probing: probes.Probes, calling_turn: str) -> ReplyFormat:
    """Add the first known call syntax that can parse a call as the chat template writes it."""

    def with_call(call: dict[str, Any], shape: CallShape | None = None) -> ReplyFormat:
        response_template = found.response_template | {"fields": found.fields | {TOOL_CALLS: call}}
        return ReplyFormat(response_template, found.end_texts, shape)

    for call in (known.HERMES_CALL, known.LLAMA3_CALL, known.GEMMA4_CALL):
        if shape := learn_shape(probing, with_call(call).read_back):
            if call is known.LLAMA3_CALL:  # Its templates write one call a turn, but the model may write more.
                shape = shape._replace(repeats=False, joiner=f"{shape.after}; {shape.before_name}")
            return with_call(call, shape)
    if probes.NAME not in calling_turn:  # The template may still ask for calls.
        prompt = probing.prompt([probes.TOOL])
        if "<tool_call>" in prompt and '"arguments"' in prompt:
            return with_call(known.HERMES_CALL, _HERMES_SHAPE)
        if known.GEMMA4_CALL["close"] in tokenizer.get_added_vocab():
            return with_call(known.GEMMA4_CALL, _GEMMA4_SHAPE)
    return found
