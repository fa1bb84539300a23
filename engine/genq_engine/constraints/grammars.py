"""Writes what a request demands of its answer, or of its tool calls, as a grammar for llguidance."""

import json
import re
from itertools import groupby
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

from genq_engine.chat.formats import CallShape
from genq_engine.constraints.schemas import without_unlisted_keys
from genq_protocol import JobFailed, Request, Sampling
from genq_protocol.tools import Tool, tool_name

# With free whitespace a model can pad for ever. A schema may choose otherwise, under "x-guidance".
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def answer_grammar(sampling: Sampling) -> str:
    if sampling.json_schema is not None:
        return _json(sampling.json_schema)
    if sampling.regex is not None:
        return grammar_from("regex", sampling.regex)
    return _lark(sampling.grammar or "")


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


def _lark(grammar: str) -> str:
    """GBNF's rules become terminals where they can, and a terminal takes all the text that it can.

    So `a b` never ends if `a` could take what `b` needs. Within a single terminal there is no such greed.
    """
    if is_lark_syntax(grammar):
        return grammar
    lark = grammar_from("gbnf", grammar)
    as_one_terminal = re.sub("^start:", "start: GENQ_ROOT\nGENQ_ROOT:", lark, flags=re.MULTILINE)
    is_recursive, _ = LLMatcher.validate_grammar_with_warnings(as_one_terminal)
    return lark if is_recursive else as_one_terminal


def _json(schema: dict[str, Any]) -> str:
    return LLMatcher.grammar_from_json_schema(without_unlisted_keys(schema), defaults=_ONE_LINE)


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
