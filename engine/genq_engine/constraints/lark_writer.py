"""Collects the rules of a Lark grammar for llguidance, and the JSON schemas that they refer to."""

import json
from collections.abc import Callable
from itertools import count, groupby
from typing import Any

from llguidance import LLTokenizer

from genq_engine.constraints.grammars import answer_grammar
from genq_protocol import Sampling


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class LarkWriter:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._numbers = count()
        self._rules: list[str] = []
        self._schemas: dict[str, dict[str, Any]] = {}  # llguidance's form of each, by its JSON.

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, alternatives: list[str]) -> None:
        self._rules.append(f"{name}: " + "\n  | ".join(alternatives))

    def rule(self, alternatives: list[str]) -> str:
        name = self.new_name()
        self.define(name, alternatives)
        return name

    def terminal(self, expression: str) -> str:
        name = self.new_name().upper()
        self.define(name, [expression])
        return name

    def schema(self, schema: dict[str, Any]) -> str:
        """A reference to JSON that fits the schema, just as a constrained answer would."""
        key = json.dumps(schema)
        if key not in self._schemas:
            written = json.loads(answer_grammar(Sampling.model_construct(json_schema=schema)))
            self._schemas[key] = written["grammars"][0] | {"name": self.new_name()}
        return f"@{self._schemas[key]['name']}"

    def terms(self, text: str, write_text: Callable[[str], str] = quoted) -> list[str]:
        """In a grammar, text never matches a special token: that is written by its id."""
        tokenizer = self._tokenizer
        terms = []
        for is_special, ids in groupby(tokenizer.tokenize_str(text, parse_special=True), tokenizer.is_special_token):
            if is_special:
                terms += [f"<[{token_id}]>" for token_id in ids]
            else:
                terms.append(write_text(tokenizer.decode_str(list(ids))))
        return terms

    def literal(self, text: str, write_text: Callable[[str], str] = quoted) -> str:
        return " ".join(self.terms(text, write_text)) or '""'

    def grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._schemas.values()]})
