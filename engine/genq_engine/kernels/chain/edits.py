"""An edit changes the logits of a few tokens in a row. Logit bias, the penalties and DRY are all edits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from genq_engine.kernels.chain.saturation import LARGEST


class Edit(NamedTuple):
    """Each token's logit is divided by `repeat` (multiplied, if it is negative), and then loses its amount."""

    token_ids: np.ndarray  # Distinct.
    amounts: np.ndarray
    repeat: float = 1.0


class JoinedEdits(NamedTuple):
    """The edits of many rows, with one column for each edited logit, so that a few calls apply them all."""

    places: np.ndarray  # int64: the row, and below it the token's id.
    numbers: np.ndarray  # float32: the repeat, and below it the amount. Both are finite.

    @classmethod
    def of(cls, stages: Sequence[Mapping[int, Edit]]) -> Self:
        """Each stage has its edits by row. The columns are in the order of the stages."""
        rows = [row for stage in stages for row in stage]
        edits = [edit for stage in stages for edit in stage.values()]
        counts = [len(edit.token_ids) for edit in edits]
        places, numbers = np.empty((2, sum(counts)), np.int64), np.empty((2, sum(counts)), np.float32)
        places[0] = np.array(rows).repeat(counts)
        places[1] = np.concatenate([edit.token_ids for edit in edits])
        numbers[0] = np.array([min(max(edit.repeat, 1 / LARGEST), LARGEST) for edit in edits]).repeat(counts)
        numbers[1] = np.concatenate([edit.amounts for edit in edits]).clip(-LARGEST, LARGEST)
        return cls(places, numbers)
