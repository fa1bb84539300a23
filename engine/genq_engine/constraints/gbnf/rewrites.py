"""Rewrites that keep a grammar's language and make it cheaper to follow.

llguidance's parser keeps an item for each place where an unfinished rule may have begun, and gives up at 2,000 items.
Each rewrite removes a common cause of that. None is needed for correctness, so each may stop when a grammar is too big.
"""

from collections import defaultdict
from contextlib import suppress

from genq_engine.constraints.gbnf.nodes import (
    Chars,
    Choice,
    Node,
    Repeat,
    Sequence,
    choice,
    loops,
    nullable_nodes,
    reachable,
    regular_nodes,
    sequence,
)

_MAX_STEPS = 200_000  # For one rewrite of the whole grammar.
_MAX_TAIL_CALLS = 64  # For one rule. Solving many rules that all call each other gives a result of exponential size.
_WIDE_CHOICE = 64


def simplify(root: Node) -> None:
    for rewrite in (_loop_tail_calls, _flatten_loops, _gather_runs, _factor_choices):
        with suppress(RecursionError):
            rewrite(root)


def _loop_tail_calls(root: Node) -> None:
    """`a ::= x a | y` becomes `a ::= x* y`, also where the call goes through other rules."""
    regular = regular_nodes(root)
    steps = 0
    for rule in reachable(root):
        if isinstance(rule, Choice) and rule not in regular and steps < _MAX_STEPS:
            tail = _TailCalls(rule, regular)
            calls, before_call, without_call = tail.divide(Choice(rule.parts))
            steps += len(tail.divided)
            if 0 < calls <= _MAX_TAIL_CALLS and without_call:
                rule.parts = [Sequence([Repeat([choice(before_call)]), choice(without_call)])]


# The number of paths that end in the call, the alternatives that lead up to it, and the alternatives that do not.
_Division = tuple[int, list[Node], list[Node]]


class _TailCalls:
    """Divides nodes by whether they end in a call of one rule."""

    def __init__(self, rule: Node, regular: set[Node]) -> None:
        self._regular = regular
        self.divided: dict[Node, _Division] = {rule: (1, [Sequence()], [])}

    def divide(self, node: Node) -> _Division:
        if node not in self.divided:
            self.divided[node] = (0, [], [node])  # This is also what a cycle back to the node finds.
            if node not in self._regular and (division := self._divide_parts(node))[0]:
                self.divided[node] = division
        return self.divided[node]

    def _divide_parts(self, node: Node) -> _Division:
        if isinstance(node, Sequence) and node.parts:
            *head, last = node.parts
            calls, before_call, without_call = self.divide(last)
            return calls, _prefixed(head, before_call), _prefixed(head, without_call)
        if isinstance(node, Repeat) and node.most == 1:
            return self.divide(Choice([*node.parts, Sequence()]) if node.least == 0 else node.parts[0])
        divisions = [self.divide(part) for part in node.parts] if isinstance(node, Choice) else []
        calls = sum(calls for calls, _, _ in divisions)
        before_call = [choice(before) for _, before, _ in divisions if before]
        without_call = [choice(without) for _, _, without in divisions if without]
        return calls, before_call, without_call


def _prefixed(head: list[Node], alternatives: list[Node]) -> list[Node]:
    return [sequence([*head, choice(alternatives)])] if alternatives else []


def _flatten_loops(root: Node) -> None:
    """`(x+ | y)*` becomes `(x | y)*`, in which a run of `x` can be read in only one way."""
    nullable = nullable_nodes(root)
    flattened: dict[Node, Node] = {}

    def flatten(node: Node) -> Node:
        """Return a node that matches the same texts when repeated, apart from the empty one."""
        if node not in flattened:
            flattened[node] = node  # This is what a cycle back to the node finds.
            flattened[node] = flatten_parts(node)
        return flattened[node]

    def flatten_parts(node: Node) -> Node:
        if isinstance(node, Repeat):
            return flatten(node.parts[0]) if node.least <= 1 else node
        needed = [part for part in node.parts if part not in nullable]
        if isinstance(node, Choice) or not needed:
            parts = [flatten(part) for part in node.parts]
            return node if parts == node.parts else choice(parts)
        if len(needed) == 1 and flatten(needed[0]) is not needed[0]:
            return sequence([part if part in nullable else flatten(part) for part in node.parts])
        return node

    for loop in loops(root):
        loop.parts = [flatten(loop.parts[0])]
        loop.least = 0 if loop in nullable else 1


def _gather_runs(root: Node) -> None:
    """`(text | other)*` becomes `text* (other text*)*`, so that a run of text can be one lexeme."""
    regular = regular_nodes(root)
    steps = 0
    for loop in loops(root):
        alternatives = _alternatives(loop.parts[0], regular)
        steps += len(alternatives)
        if steps > _MAX_STEPS:
            return
        texts = [alternative for alternative in alternatives if alternative in regular]
        others = [alternative for alternative in alternatives if alternative not in regular]
        if texts and others:
            other_then_text = Sequence([choice(others), Repeat([choice(texts)])])
            text_first = Sequence([Repeat([choice(texts)], least=1), Repeat([other_then_text])])
            loop.parts = [Choice([text_first, Repeat([other_then_text], least=1)])]
            loop.most = 1


def _alternatives(node: Node, regular: set[Node]) -> list[Node]:
    """Looks inside choices that are not regular."""
    found = []
    opened = set()
    pending = [node]
    for alternative in pending:
        if alternative in regular or not isinstance(alternative, Choice):
            found.append(alternative)
        elif alternative not in opened:
            opened.add(alternative)
            pending += alternative.parts
    return found


def _factor_choices(root: Node) -> None:
    """In a long list of alternatives, `"ab" | "ac"` becomes `"a" ("b" | "c")`."""
    steps = 0
    pending = [node for node in reachable(root) if isinstance(node, Choice)]
    for node in pending:
        if len(node.parts) < _WIDE_CHOICE or steps > _MAX_STEPS:
            continue
        others = []
        endings: defaultdict[tuple[tuple[int, int], ...], Choice] = defaultdict(Choice)
        for alternative in node.parts:
            first, *rest = _unfolded(alternative)
            steps += 1 + len(rest)
            if isinstance(first, Chars):
                endings[tuple(first.ranges)].parts.append(sequence(rest))
            else:
                others.append(alternative)
        node.parts = others + [Sequence([Chars(ranges=list(ranges)), ending]) for ranges, ending in endings.items()]
        pending += endings.values()


def _unfolded(node: Node) -> list[Node]:
    """The node as a sequence whose first part is as small as it can be."""
    is_sequence = isinstance(node, Sequence) or (isinstance(node, Choice) and len(node.parts) == 1)
    return [*_unfolded(node.parts[0]), *node.parts[1:]] if is_sequence and node.parts else [node]
