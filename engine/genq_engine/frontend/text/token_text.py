"""The parts that a job's output is made of, before and after it is sorted."""

from typing import Literal, NamedTuple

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
