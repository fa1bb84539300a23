"""The parts that a job's output is made of."""

from typing import Literal, NamedTuple

from genq_protocol import FailedCall, ToolCall


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Piece = Text | ToolCall | FailedCall
