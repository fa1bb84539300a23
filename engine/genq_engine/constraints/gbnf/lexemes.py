"""Decides which parts of a grammar llguidance may match as single lexemes.

GBNF has no lexer, but llguidance does, and is fast only inside a lexeme. Its lexer is greedy: it ends a lexeme only
when no lexeme can take the next byte, and it never goes back. So a text is lost if one reading of it needs a lexeme to
end at a byte where another reading goes on within one. Lexemes of one character never disagree like that.

We start from the largest lexemes possible. Two neighbouring characters are always joined by a `Sequence` or a `Repeat`,
which we call their *joint*. We follow all readings of all texts side by side, and note which joints can be crossed at
the same byte. If one of those is split into separate lexemes, then all of them must be.

The search sees more texts than the grammar has: it does not count repetitions, it lets a recursive rule return to any
caller, and it knows a character only by its first byte. So it may split too much, but never too little.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from genq_engine.constraints.gbnf.nodes import (
    Chars,
    Choice,
    Node,
    Repeat,
    Token,
    nullable_nodes,
    parents_of,
    regular_nodes,
)
from genq_engine.constraints.gbnf.tokens import TokenClasses

_MAX_STEPS = 1_000_000
_STEPS_FOR_A_NODE = 5
_BYTES = 256  # In a set of symbols, the low bits stand for bytes and the bits above them for classes of tokens.


class TokenMeetsText(ValueError):
    def __init__(self) -> None:
        super().__init__("at one point, the same token could match both text and a reference such as !<token>")


class _TooBig(Exception):
    pass


def nodes_to_split(root: Node, tokens: TokenClasses) -> set[Node]:
    """The nodes that must be rules for llguidance's parser. Any other node can be a lexeme."""
    parents = parents_of(root)
    regular = regular_nodes(root)
    if root in regular:
        return set()
    try:
        groups = _Search(root, regular, tokens).joints_crossed_together()
    except (_TooBig, RecursionError):
        if any(map(_first_bytes_of_token, parents)):
            raise TokenMeetsText from None
        return {node for node in parents if not isinstance(node, Chars)}

    forces_split = {node: list(above) for node, above in parents.items()}
    for joints in groups:
        for joint, neighbour in zip(joints, [*joints[1:], joints[0]], strict=True):
            forces_split[joint].append(neighbour)  # In a ring, each joint leads to all the others.
    split = set(parents) - regular
    pending = list(split)
    while pending:
        forced = set(forces_split[pending.pop()]) - split
        split |= forced
        pending += forced
    return split


@dataclass(eq=False)
class _Position:
    """One place where a character or a token is read. With no symbols, it is the way into or out of a rule."""

    symbols: int = 0
    token_bytes: int = 0  # The first bytes of the ordinary tokens that it reads as tokens.
    links: list[tuple[Node, list["_Position"]]] = field(default_factory=list)  # A joint, and what is next across it.


_Ends = tuple[list[_Position], list[_Position]]  # Where a node can start, and where it can finish.


class _Search:
    """Builds the grammar's position automaton, and visits each set of positions that some text can reach."""

    def __init__(self, root: Node, regular: set[Node], tokens: TokenClasses) -> None:
        self._root = root
        self._regular = regular
        self._nullable = nullable_nodes(root)
        self._tokens = tokens
        self._steps = 0
        self._rules: dict[Node, _Ends] = {}
        self._unbuilt: list[Node] = []

    def joints_crossed_together(self) -> list[list[Node]]:
        start = frozenset(self._build())
        seen = {start}
        pending = [start]
        groups = set()
        while pending:
            for moves in self._moves_by_symbol(pending.pop()):
                groups.add(frozenset(joint for joint, _ in moves))
                reached = frozenset(position for _, position in moves)
                if reached not in seen:
                    seen.add(reached)
                    pending.append(reached)
        return [list(joints) for joints in groups]

    def _build(self) -> list[_Position]:
        start, _ = self._ends(self._root)
        for rule in self._unbuilt:
            way_in, way_out = self._rules[rule]
            first, last = self._connect_parts(rule)
            self._link(way_in, rule, first)
            self._link(last, rule, way_out)
        return start

    def _ends(self, node: Node) -> _Ends:
        """A regular node gets new positions for each use. Any other may be recursive, so all its uses share them."""
        self._spend(_STEPS_FOR_A_NODE)
        if node in self._regular:
            return self._connect_parts(node)
        if node not in self._rules:
            self._rules[node] = [_Position()], [_Position()]
            self._unbuilt.append(node)
        return self._rules[node]

    def _connect_parts(self, node: Node) -> _Ends:
        if isinstance(node, Chars):
            position = _Position(_first_bytes(node))
            return [position], [position]
        if isinstance(node, Token):
            classes = sum(1 << number for number in self._tokens.matched_by(node))
            position = _Position(classes << _BYTES, _first_bytes_of_token(node))
            return [position], [position]
        first: list[_Position] = []
        last: list[_Position] = []
        may_start = True
        for part in node.parts:
            part_first, part_last = self._ends(part)
            if may_start:
                first += part_first
            if not isinstance(node, Choice):
                self._link(last, node, part_first)
                if part not in self._nullable:
                    may_start = False
                    last = []
            last += part_last
        if isinstance(node, Repeat) and node.most != 1:
            self._link(last, node, first)
        return first, last

    def _link(self, sources: list[_Position], joint: Node, targets: list[_Position]) -> None:
        self._spend(len(sources))
        for source in sources:
            source.links.append((joint, targets))

    def _moves_by_symbol(self, positions: frozenset[_Position]) -> list[list[tuple[Node, _Position]]]:
        """For each set of symbols that are treated alike, the joints crossed and the positions reached."""
        moves = self._moves(positions)
        token_bytes = reduce(or_, (position.token_bytes for same in moves.values() for _, position in same), 0)
        all_symbols = reduce(or_, moves, 0)
        if token_bytes & all_symbols:
            raise TokenMeetsText
        cells = [all_symbols]
        for symbols in moves:
            self._spend(len(cells))
            cells = [half for cell in cells for half in (cell & symbols, cell & ~symbols) if half]
        by_cell = [[move for symbols, same in moves.items() if symbols & cell for move in same] for cell in cells]
        self._spend(sum(map(len, by_cell)))
        return list(filter(None, by_cell))

    def _moves(self, positions: frozenset[_Position]) -> dict[int, list[tuple[Node, _Position]]]:
        """What can be read next, keyed by its symbols."""
        moves = defaultdict(list)
        passed = set(positions)
        pending = list(positions)
        while pending:
            for joint, targets in pending.pop().links:
                self._spend(len(targets))
                for target in targets:
                    if target.symbols:
                        moves[target.symbols].append((joint, target))
                    elif target not in passed:
                        passed.add(target)
                        pending.append(target)
        return moves

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooBig


def _first_bytes(node: Chars) -> int:
    bits = 0
    for low, high in node.ranges:
        lowest, highest = chr(low).encode()[0], chr(high).encode()[0]
        bits |= (2 << highest) - (1 << lowest)
    return bits


def _first_bytes_of_token(node: Node) -> int:
    if not isinstance(node, Token):
        return 0
    if node.is_negated:
        return (1 << _BYTES) - 1
    return 1 << node.text[0] if node.text else 0
