"""How a step's inputs are declared. `Batch` holds the declarations, and CPU replay and CUDA graphs follow them."""

from enum import Enum, auto
from typing import NamedTuple, get_type_hints

import numpy as np


class Per(Enum):
    """What an input has one entry for."""

    TOKEN = auto()
    LOGIT_ROW = auto()
    SPAN_BOUNDARY = auto()  # The start of each span, and the end of the last one.
    BLOCK = auto()  # A table with a row for each span and a column for each of its blocks.

    def largest_shape(self, tokens: int, table_width: int = 0) -> tuple[int, ...]:
        """The shape that holds any step of this many tokens. Each token may be a span, and may need logits."""
        if self is Per.BLOCK:
            return tokens, table_width
        return (tokens + 1,) if self is Per.SPAN_BOUNDARY else (tokens,)


class Padding(Enum):
    """Padding that is not a constant. The tokens that pad a batch form one more span, and empty spans follow it."""

    SPAN_COUNT = auto()  # The number of real spans, which is also the index of the padding's span.
    TOKEN_COUNT = auto()  # The number of tokens, padding included.
    NEVER_READ = auto()  # No kernel reads these entries, so they may keep the values of an earlier step.


class Input(NamedTuple):
    """One input's declaration. `padding` fills the entries of a fixed-size buffer that a step does not use."""

    per: Per
    dtype: type[np.generic]
    padding: int | Padding

    def padding_value(self, tokens: int, spans: int) -> int:
        """The value for a step of `spans` spans that is padded to `tokens` tokens."""
        if isinstance(self.padding, int):
            return self.padding
        return {Padding.SPAN_COUNT: spans, Padding.TOKEN_COUNT: tokens, Padding.NEVER_READ: 0}[self.padding]


def declared_inputs(holder: type) -> dict[str, Input]:
    """The fields of a class that are written as `name: Annotated[Tensor, Input(...)]`."""
    hints = get_type_hints(holder, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
