"""Writes a grammar in llguidance's Lark, where a name in lower case is a rule and one in upper case a lexeme."""

import json

from genq_engine.constraints.gbnf.nodes import Chars, Choice, Node, Repeat, Sequence, Token, reachable
from genq_engine.constraints.gbnf.tokens import TokenClasses

# As in llama.cpp, any tokens may spell a text. Otherwise llguidance looks for the end of each stretch that leaves no
# choice, and `root ::= "x" root` has none.
_OPTIONS = '%llguidance {"no_forcing": true}'
_NOTHING = r"/[^\s\S]/"


def write_lark(root: Node, split: set[Node], tokens: TokenClasses) -> str:
    nodes = reachable(root)
    rules = {node: f"rule_{number}" for number, node in enumerate(nodes)}
    lexemes = {node: f"TEXT_{number}" for number, node in enumerate(nodes) if node not in split}
    lines = [_OPTIONS, f"start: {rules[root]}"]
    for node in nodes:
        if node in split:
            lines.append(f"{rules[node]}: {_body(node, rules, tokens)}")
        else:
            # llguidance has room for 65,000 symbols. All uses of a rule share one, but each use of a lexeme takes one.
            lines.append(f"{rules[node]}: {lexemes[node]}")
            lines.append(f"{lexemes[node]}: {_lexeme_body(node, lexemes, tokens)}")
    return "\n".join(lines)


def _body(node: Node, names: dict[Node, str], tokens: TokenClasses) -> str:
    parts = [names[part] for part in node.parts]
    if isinstance(node, Chars):
        ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
        return f"/[{ranges}]/"
    if isinstance(node, Token):
        return " | ".join(tokens.lark[number] for number in tokens.matched_by(node))
    if isinstance(node, Repeat):
        most = "" if node.most is None else node.most
        return f"{parts[0]}{{{node.least},{most}}}"
    if isinstance(node, Choice):
        return " | ".join(parts) or _NOTHING
    return " ".join(parts) or '""'


def _lexeme_body(node: Node, names: dict[Node, str], tokens: TokenClasses) -> str:
    """A literal is written as one string, which llguidance compiles much faster than its characters."""
    letters = [_letter(part) for part in node.parts]
    if isinstance(node, Sequence) and all(letters):
        return json.dumps("".join(letters), ensure_ascii=False)
    return _body(node, names, tokens)


def _letter(node: Node) -> str:
    """The one character that the node matches, if it has only one and Lark's strings can hold it."""
    if not isinstance(node, Chars):
        return ""
    lowest, highest = chr(node.ranges[0][0]), chr(node.ranges[-1][1])
    return lowest if lowest == highest and lowest != "\x7f" else ""
