"""Writes tool calls as a grammar for llguidance, in the shape that the model writes them."""

import re

from llguidance import LLTokenizer, regex_to_lark

from genq_engine.constraints.lark_writer import LarkWriter, quoted
from genq_engine.constraints.schemas.subschemas import Schema
from genq_engine.constraints.tool_calls.key_values import KeyValueRules
from genq_engine.frontend.replies.call_shapes import CallShape
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_engine.frontend.replies.response_templates import TAG
from genq_protocol import JobFailed, Request
from genq_protocol.tools import Tool, is_strict, tool_name

WRAPPER = '{"function": '  # Models that write a call as bare JSON sometimes wrap it, as a tool's definition is.

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_MOST_SPACES = 24  # With no limit, a model can pad for ever.
_ANY_LAYOUT = {"whitespace_pattern": rf"[ \n\t]{{1,{_MOST_SPACES}}}", "item_separator": ",", "key_separator": ":"}
_PLACE_FOR_SPACES = re.compile(r"\s+|(?<=\{)(?!\s)|(?<!\s)(?=\})")


def shape_of(reply_format: ReplyFormat) -> CallShape:
    if reply_format.call_shape is None:
        raise JobFailed(
            "unsupported",
            "This model's tool calls cannot be written as a grammar, so they cannot be forced, made strict or "
            'combined with a constraint. Use tool_choice="auto", no strict tool and no constraint.',
        )
    return reply_format.call_shape


def only_calls_grammar(request: Request, reply_format: ReplyFormat, tokenizer: LLTokenizer) -> str:
    """A reply that is nothing but calls. Every tool is held to its schema."""
    shape, writer = shape_of(reply_format), LarkWriter(tokenizer)
    schemas = {tool_name(tool): _parameters(tool) for tool in request.callable_tools}
    has_several = shape.repeats and request.may_call_many
    if not has_several:
        shape = shape._replace(joiner=None)
    calls = _calls(writer, reply_format, shape, schemas, spaces_vary=False)
    return writer.grammar(f'{calls} ("\\n"? {calls})*' if has_several and not shape.joiner else calls)


def chosen_call_grammar(request: Request, reply_format: ReplyFormat, tokenizer: LLTokenizer) -> str:
    """A call that the model has begun by itself. Only strict tools are held to their schemas."""
    shape, writer = shape_of(reply_format), LarkWriter(tokenizer)
    schemas = {}
    for tool in request.callable_tools:
        schema: Schema = _parameters(tool) if is_strict(tool) else {"type": "object"}
        schemas[tool_name(tool)] = schema | {"x-guidance": _ANY_LAYOUT | schema.get("x-guidance", {})}
    # Spaces may not vary inside a marker, or the parser would miss it.
    closer = reply_format.call_field.get("close_pattern") or reply_format.call_field.get("close")
    has_plain_markers = shape.opener_tail is None and (closer is None or TAG.fullmatch(str(closer)) is not None)
    calls = _calls(writer, reply_format, shape, schemas, has_plain_markers and not shape.pairs)
    if has_plain_markers and shape.before_name.startswith("{"):
        call = _calls(writer, reply_format, shape._replace(joiner=None), schemas, spaces_vary=True)
        calls += f" | {quoted(WRAPPER)} {call} {_with_any_spaces('}')}"
    return writer.grammar(calls)


def _calls(
    writer: LarkWriter, reply_format: ReplyFormat, shape: CallShape, schemas: dict[str, Schema], spaces_vary: bool
) -> str:
    """One pair of markers, and the call or the calls between them."""

    def literal(text: str) -> str:
        return writer.literal(text, _with_any_spaces if spaces_vary else quoted)

    def call(closing: str) -> str:
        alternatives = []
        for name, schema in schemas.items():
            if shape.pairs:
                rest = KeyValueRules(writer, reply_format, schema).after_name(shape, shape.pairs, closing)
            else:
                rest = f"{literal(shape.before_arguments)} {writer.schema(schema)} {literal(closing)}"
            alternatives.append(f"{quoted(name)} {rest}")
        return writer.rule(alternatives)

    earlier = f"{call(shape.joiner)}*" if shape.joiner else ""
    return writer.rule([f"{literal(shape.before_name)} {earlier} {call(shape.after)}"])


def _with_any_spaces(text: str) -> str:
    parts = [regex_to_lark(re.escape(part), "") for part in _PLACE_FOR_SPACES.split(text)]
    return "/" + rf"[ \n\t]{{0,{_MOST_SPACES}}}".join(parts) + "/"


def _parameters(tool: Tool) -> Schema:
    return {"type": "object"} | (tool["function"].get("parameters") or _NO_PARAMETERS)
