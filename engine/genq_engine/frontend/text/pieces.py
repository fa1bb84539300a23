"""The parts that a job's output is made of, before and after it is sorted."""

from typing import Literal, NamedTuple

from genq_protocol import FailedCall, ToolCall

# What a constraint knows about a token's text, which no marker can tell:
#   marked     nothing, so the reply's markers decide
#   call       it is part of a tool call that a grammar holds to the tool's schema
#   answer     it is part of the answer, even if it looks like a marker
#   undecided  later tokens will tell
Role = Literal["marked", "call", "answer", "undecided"]


class Written(NamedTuple):
    """The text of one token."""

    text: str
    is_hidden: bool  # A special token that is neither shown nor a marker of the reply's format.
    may_stop: bool  # False until `min_tokens` have been written.
    role: Role


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Piece = Text | ToolCall | FailedCall


def answer_in(pieces: list[Piece]) -> str:
    """The text of a failed call is part of the answer."""
    texts = (piece for piece in pieces if isinstance(piece, Text | FailedCall))
    return "".join(piece.text for piece in texts if isinstance(piece, FailedCall) or piece.kind == "content")
