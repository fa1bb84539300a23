"""The text of one token, before it is sorted into reasoning, answer and tool calls."""

from typing import Literal, NamedTuple

# What a job's constraint knows about a token's text:
#   marked     nothing, so the reply's markers decide
#   call       it is part of a tool call that a grammar holds to the tool's schema
#   answer     it is part of the answer, even if it looks like a marker
#   undecided  later tokens will tell
TokenRole = Literal["marked", "call", "answer", "undecided"]


class TokenText(NamedTuple):
    text: str
    is_hidden: bool  # A special token that is neither shown nor a marker of the reply's format.
    may_stop: bool  # False until `min_tokens` have been written.
    role: TokenRole
