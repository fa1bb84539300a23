"""A grammar as a graph. A reference to a rule is that rule's own node, so recursion is a cycle.

Nodes compare by identity.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache

# In llguidance, following a deeper grammar could overflow the stack and take the worker with it.
_MAX_DEPTH = 1000


@dataclass(eq=False, repr=False)
class Node:
    parts: list["Node"] = field(default_factory=list)


class Sequence(Node):
    """With no parts, it matches the empty text."""


class Choice(Node):
    """With no parts, it matches nothing."""


@dataclass(eq=False, repr=False, kw_only=True)
class Repeat(Node):
    """It has one part."""

    least: int = 0
    most: int | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Chars(Node):
    """One character, from sorted inclusive ranges of code points."""

    ranges: list[tuple[int, int]]


@dataclass(eq=False, repr=False, kw_only=True)
class Token(Node):
    """One token of the model's vocabulary or, if negated, any one token but that."""

    id: int
    text: bytes | None  # None for a special token.
    is_negated: bool = False


def chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Node:
    """Code points that UTF-8 cannot encode are left out, as no model can write them."""
    excluded = list(ranges) if negated else _gaps(ranges)
    included = _gaps([*excluded, (0xD800, 0xDFFF)])
    return Chars(ranges=included) if included else Choice()


@lru_cache(maxsize=4096)
def character(code_point: int) -> Node:
    return chars([(code_point, code_point)])


def _gaps(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    end = 0x110000
    gaps = []
    start = 0
    for low, high in sorted([*ranges, (end, end)]):
        if low <= high and low <= end:
            if start < low:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
    return gaps


def sequence(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Sequence(parts)


def choice(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Choice(parts)


def reachable(root: Node) -> list[Node]:
    """Each node comes after its parts, except where they form a cycle."""
    ordered = []
    seen = {root}
    path = [(root, iter(root.parts))]
    while path:
        node, parts = path[-1]
        part = next((part for part in parts if part not in seen), None)
        if part is None:
            ordered.append(node)
            path.pop()
        elif len(path) == _MAX_DEPTH:
            raise ValueError(f"its rules nest more than {_MAX_DEPTH} deep")
        else:
            seen.add(part)
            path.append((part, iter(part.parts)))
    return ordered


def loops(root: Node) -> list[Repeat]:
    """Every `*` and `+`."""
    return [node for node in reachable(root) if isinstance(node, Repeat) and node.least <= 1 and node.most is None]


def regular_nodes(root: Node) -> set[Node]:
    """Those that lead to no cycle and no token, and so can be written as a regular expression."""
    return _grow(root, lambda node: len(node.parts) + isinstance(node, Token))


def nullable_nodes(root: Node) -> set[Node]:
    """Those that match the empty text."""

    def nullable_parts_needed(node: Node) -> int:
        if isinstance(node, Repeat):
            return min(node.least, 1)
        return len(node.parts) if isinstance(node, Sequence) else 1

    return _grow(root, nullable_parts_needed)


def parents_of(root: Node) -> dict[Node, list[Node]]:
    parents: dict[Node, list[Node]] = {node: [] for node in reachable(root)}
    for node in parents:
        for part in node.parts:
            parents[part].append(node)
    return parents


def _grow(root: Node, parts_needed: Callable[[Node], int]) -> set[Node]:
    """The smallest set that holds every node with at least so many of its parts in the set."""
    parents = parents_of(root)
    missing = {node: parts_needed(node) for node in parents}
    members = [node for node in parents if missing[node] == 0]
    for member in members:
        for parent in parents[member]:
            missing[parent] -= 1
            if missing[parent] == 0:
                members.append(parent)
    return set(members)
