"""Reads GBNF. It also takes what llama.cpp refuses for its own reasons: `_` in names, and left recursion."""

import re
from collections import defaultdict

from llguidance import LLTokenizer

from genq_engine.constraints.gbnf.nodes import (
    Choice,
    Node,
    Repeat,
    Sequence,
    Token,
    character,
    chars,
    choice,
    reachable,
    sequence,
)

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_NUMBER = re.compile(r"[0-9]+")
_BLANKS = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_RULE_END = re.compile(r"[\r\n]|\Z")
_CODE_POINT = re.compile(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_RANGE_DASH = re.compile(r"-(?!\])")
_TOKEN_NAME = re.compile(r"<[^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(source: str, tokenizer: LLTokenizer | None) -> Node:
    """Return the rule named `root`. Raises `ValueError`."""
    return _Parser(source, tokenizer).grammar()


class _Parser:
    def __init__(self, source: str, tokenizer: LLTokenizer | None) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._at = 0
        self._open_groups = 0
        self._rules: defaultdict[str, Choice] = defaultdict(Choice)  # A rule has no parts until it is defined.

    def grammar(self) -> Node:
        self._match(_BLANK_LINES)
        while self._at < len(self._source):
            self._rule()
            self._match(_BLANK_LINES)
        root = self._rules["root"]
        defined: list[Node] = [rule for rule in self._rules.values() if rule.parts]
        used = set(reachable(Sequence([root, *defined])))
        for name, rule in self._rules.items():
            if rule in used and not rule.parts:
                raise ValueError(f"the GBNF rule {name!r} is not defined")
        return root

    def _rule(self) -> None:
        name = self._require(_NAME, "the name of a rule")
        self._match(_BLANKS)
        self._expect("::=")
        self._match(_BLANK_LINES)
        self._rules[name].parts = self._alternatives()  # A later definition replaces an earlier one.
        self._require(_RULE_END, "the end of the line")

    def _alternatives(self) -> list[Node]:
        alternatives = [self._sequence()]
        while self._take("|"):
            self._match(_BLANK_LINES)
            alternatives.append(self._sequence())
        return alternatives

    def _sequence(self) -> Node:
        items: list[Node] = []
        while True:
            if item := self._item():
                items.append(item)
            elif counts := self._counts():
                if not items:
                    raise self._error("something to repeat before this")
                least, most = counts
                items[-1] = Sequence() if most == 0 else Repeat([items[-1]], least=least, most=most)
            else:
                return sequence(items)
            self._skip_space()

    def _item(self) -> Node | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("("):
            return self._group()
        if self._take("."):
            return chars([], negated=True)
        if self._source.startswith(("<", "!"), self._at):
            return self._token()
        name = self._match(_NAME)
        return self._rules[name] if name else None

    def _literal(self) -> Node:
        characters = []
        while not self._take('"'):
            characters.append(character(self._code_point('"')))
        return sequence(characters)

    def _class(self) -> Node:
        negated = self._take("^")
        ranges = []
        while not self._take("]"):
            low = self._code_point("]")
            high = self._code_point("]") if self._match(_RANGE_DASH) else low
            ranges.append((low, high))
        # To llama.cpp, both [] and [^] are the empty text.
        return chars(ranges, negated=negated) if ranges else Sequence()

    def _code_point(self, closer: str) -> int:
        is_escaped = self._take("\\")
        if is_escaped and (escape := self._match(_CODE_POINT)):
            return int(escape[1:], 16)
        written = self._source[self._at : self._at + 1]
        if not written:
            raise self._error(f"a closing {closer}")
        if is_escaped and written not in _ESCAPES:
            raise self._error(r"an escape: \xXX, \uXXXX, \UXXXXXXXX, or \ and one of t r n \ " + '" [ ] -')
        self._at += 1
        return ord(_ESCAPES[written] if is_escaped else written)

    def _group(self) -> Node:
        self._open_groups += 1
        self._skip_space()
        alternatives = self._alternatives()
        self._expect(")")
        self._open_groups -= 1
        return choice(alternatives)

    def _token(self) -> Node:
        tokenizer = self._tokenizer
        if tokenizer is None:
            raise self._error("text, as there is no vocabulary to look up a token in")
        is_negated = self._take("!")
        if self._take("<["):
            written = self._require(_NUMBER, "a token's id")
            self._expect("]>")
            token_ids = [int(written)]
        else:
            written = self._require(_TOKEN_NAME, "a token, as <name> or <[id]>")
            token_ids = tokenizer.tokenize_str(written, parse_special=True)
        if len(token_ids) != 1 or token_ids[0] >= tokenizer.vocab_size:
            raise ValueError(f"{written!r} is not one token of this model")
        text = None if tokenizer.is_special_token(token_ids[0]) else tokenizer.decode_bytes(token_ids)
        return Token(id=token_ids[0], text=text, is_negated=is_negated)

    def _counts(self) -> tuple[int, int | None] | None:
        for sign, counts in _REPEATS.items():
            if self._take(sign):
                return counts
        if not self._take("{"):
            return None
        least = self._count()
        if least is None:
            raise self._error("a number")
        most = self._count() if self._take(",") else least
        if most is not None and most < least:
            raise self._error(f"at least {least} before this")
        self._expect("}")
        return least, most

    def _count(self) -> int | None:
        self._skip_space()
        digits = self._match(_NUMBER)
        self._skip_space()
        return int(digits) if digits else None

    def _skip_space(self) -> None:
        """Outside parentheses, a line break ends the rule."""
        self._match(_BLANK_LINES if self._open_groups else _BLANKS)

    def _take(self, text: str) -> bool:
        is_next = self._source.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise self._error(text)

    def _match(self, pattern: re.Pattern[str]) -> str | None:
        found = pattern.match(self._source, self._at)
        if found is None:
            return None
        self._at = found.end()
        return found[0]

    def _require(self, pattern: re.Pattern[str], expected: str) -> str:
        found = self._match(pattern)
        if found is None:
            raise self._error(expected)
        return found

    def _error(self, expected: str) -> ValueError:
        line = self._source.count("\n", 0, self._at) + 1
        rest = self._source[self._at : self._at + 20]
        return ValueError(f"GBNF line {line}, at {repr(rest) if rest else 'the end'}: expected {expected}")
