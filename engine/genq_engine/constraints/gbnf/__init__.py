"""Translates GBNF, llama.cpp's grammar format, into llguidance's Lark, keeping its language exactly."""

from llguidance import LLTokenizer

from genq_engine.constraints.gbnf.lark import write_lark
from genq_engine.constraints.gbnf.lexemes import TokenMeetsText, nodes_to_split
from genq_engine.constraints.gbnf.parser import parse
from genq_engine.constraints.gbnf.rewrites import simplify
from genq_engine.constraints.gbnf.tokens import TokenClasses, spell_out_tokens


def gbnf_to_lark(source: str, tokenizer: LLTokenizer | None) -> str:
    """Raises `ValueError`. The tokenizer is needed only by a grammar that refers to tokens."""
    try:
        return _translate(source, tokenizer, as_text=False)
    except TokenMeetsText:
        return _translate(source, tokenizer, as_text=True)


def _translate(source: str, tokenizer: LLTokenizer | None, *, as_text: bool) -> str:
    root = parse(source, tokenizer)
    if as_text:
        spell_out_tokens(root)
    simplify(root)
    tokens = TokenClasses(root, tokenizer.eos_tokens if tokenizer else [])
    return write_lark(root, nodes_to_split(root, tokens), tokens)
