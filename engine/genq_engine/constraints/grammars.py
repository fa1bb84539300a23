"""Writes what a request demands of its answer, or of its tool calls, as a grammar for llguidance."""

import json
import re
from itertools import groupby
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from genq_engine.chat.formats import CallShape
from genq_engine.constraints.gbnf import gbnf_to_lark
from genq_engine.constraints.schemas import enforceable
from genq_protocol import JobFailed, Request, Sampling
from genq_protocol.tools import Tool, tool_name

# Where GBNF must be followed a character at a time, as for a name that a keyword may follow with no space, one mask
# over 150,000 tokens can take millions of the parser's items. llguidance's own limit is 50,000.
LIMITS = LLParserLimits(verbose_errors=False, step_max_items=4_000_000)

# With free whitespace a model can pad for ever. A schema may choose otherwise, under "x-guidance".
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


def answer_grammar(sampling: Sampling, tokenizer: LLTokenizer | None = None) -> str:
    if sampling.json_schema is not None:
        return _json(sampling.json_schema)
    if sampling.regex is not None:
        return grammar_from("regex", sampling.regex)
    grammar = sampling.grammar or ""
    is_lark = _LARK_START.search(grammar) and not _GBNF_ROOT.search(grammar)
    return grammar if is_lark else gbnf_to_lark(grammar, tokenizer)


def literal_grammar(text: str, tokenizer: LLTokenizer) -> str:
    return f"start: {_literal(text, tokenizer)}"


def calls_grammar(request: Request, shape: CallShape | None, tokenizer: LLTokenizer) -> str:
    if shape is None:
        raise JobFailed(
            "unsupported",
            "This model's tool calls cannot be written as a grammar, so they cannot be forced or combined with "
            'a constraint. Use tool_choice="auto" and no constraint.',
        )
    tools = {f"tool_{n}": tool for n, tool in enumerate(request.callable_tools)}
    start = 'call ("\\n" call)*' if shape.repeats and request.tool_choice in ("auto", "required") else "call"
    calls = " | ".join(_call(tool, name, shape, tokenizer) for name, tool in tools.items())
    arguments = [_arguments(tool) | {"name": name} for name, tool in tools.items()]
    return json.dumps({"grammars": [{"lark_grammar": f"start: {start}\ncall: {calls}"}, *arguments]})


def _json(schema: dict[str, Any]) -> str:
    return LLMatcher.grammar_from_json_schema(enforceable(schema), defaults=_ONE_LINE)


def _arguments(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object"} | (tool["function"].get("parameters") or _NO_PARAMETERS)
    return dict(json.loads(_json(schema))["grammars"][0])


def _call(tool: Tool, arguments: str, shape: CallShape, tokenizer: LLTokenizer) -> str:
    head = shape.before_name + tool_name(tool) + shape.before_arguments
    return f"{_literal(head, tokenizer)} @{arguments} {_literal(shape.after, tokenizer)}"


def _literal(text: str, tokenizer: LLTokenizer) -> str:
    """In a grammar, text never matches a special token: that is written by its id."""
    terms = []
    for is_special, token_ids in groupby(tokenizer.tokenize_str(text, parse_special=True), tokenizer.is_special_token):
        if is_special:
            terms += [f"<[{token_id}]>" for token_id in token_ids]
        else:
            terms.append(json.dumps(tokenizer.decode_str(list(token_ids)), ensure_ascii=False))
    return " ".join(terms)
