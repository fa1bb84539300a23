"""Writes what a request demands of its answer as a grammar for llguidance."""

import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from genq_engine.constraints.gbnf import gbnf_to_lark
from genq_engine.constraints.schemas import enforceable
from genq_protocol import Sampling

# Some GBNF must be parsed a character at a time, such as a name that a keyword may follow with no space. One mask
# over 150,000 tokens can then take millions of parser items, and llguidance's default limit is 50,000.
LIMITS = LLParserLimits(verbose_errors=False, step_max_items=4_000_000)

# With free whitespace a model can pad for ever. A schema may choose otherwise, under "x-guidance".
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)
_LARK_TERMINAL = re.compile(r"^[ \t]*_?[A-Z][A-Z0-9_-]*[ \t]*:", re.MULTILINE)
_MOST_TERMINALS = 2000  # A longer chain of terminals, each made from the next, takes llguidance minutes to compile.
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


def answer_grammar(sampling: Sampling, tokenizer: LLTokenizer | None = None) -> str:
    if sampling.json_schema is not None:
        return LLMatcher.grammar_from_json_schema(enforceable(sampling.json_schema), defaults=_ONE_LINE)
    if sampling.regex is not None:
        return grammar_from("regex", sampling.regex)
    grammar = sampling.grammar or ""
    is_lark = _LARK_START.search(grammar) and not _GBNF_ROOT.search(grammar)
    if is_lark and len(_LARK_TERMINAL.findall(grammar)) > _MOST_TERMINALS:
        raise ValueError(f"it defines more than {_MOST_TERMINALS} terminals")
    return grammar if is_lark else gbnf_to_lark(grammar, tokenizer)
