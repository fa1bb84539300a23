"""Edits the regular expressions in a JSON Schema."""

import re

# A class does not end at a `]` that comes first in it, nor at the end of a named class such as `[:digit:]`.
_CLASS = r"\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\]\\])*\]?"
# An escape, a class, the opening of a lookaround, or any other character.
_PIECE = re.compile(rf"\\.|{_CLASS}|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")
_DOT_TAKES_ALL = re.compile(r"\(\?[a-zA-Z]*s")


def with_javascript_dots(pattern: str) -> str:
    """In a schema `.` matches no line break, but llguidance leaves out only `\\n`."""
    if _DOT_TAKES_ALL.search(pattern):
        return pattern
    return "".join(r"[^\n\r\u2028\u2029]" if piece == "." else piece for piece in _PIECE.findall(pattern))


def without_lookarounds(pattern: str) -> str:
    """The result matches every text that the pattern matches, and perhaps more."""
    kept = []
    open_groups = 0  # Counted only inside a lookaround.
    for piece in _PIECE.findall(pattern):
        if piece in _LOOKAROUNDS or (open_groups and piece == "("):
            open_groups += 1
        elif open_groups and piece == ")":
            open_groups -= 1
        elif not open_groups and piece not in _WORD_BOUNDARIES:
            kept.append(piece)
    return "".join(kept)
