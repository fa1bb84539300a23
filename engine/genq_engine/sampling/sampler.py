"""From a batch of logits to a token for each row, with each row's own settings."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.chain.saturation import LARGEST, REMOVED
from genq_engine.kernels.chain.shortlists import Candidates
from genq_engine.kernels.transfer import upload, upload_indices
from genq_engine.sampling.chain import Row
from genq_engine.sampling.row_settings import within_float32

NO_TOKEN = -1  # The row held a NaN, or had no finite best logit.


class Drawn(NamedTuple):
    token_id: int
    probability: float  # Its probability among the tokens that the filters kept.

    @classmethod
    def read(cls, row: list[float]) -> "Drawn":
        """Read one row of the result of `Sampler.draw`."""
        token_id, probability = row
        return cls(NO_TOKEN if math.isnan(probability) else int(token_id), probability)


def guide(logits: Tensor, negative: Tensor, scales: list[float]) -> Tensor:
    """Classifier-free guidance: move each row away from its negative prompt's logits. Overwrites `logits`."""
    host_scales = np.array([within_float32(scale) for scale in scales], dtype=np.float32)
    logits.sub_(negative).mul_(upload(host_scales, logits.device)[:, None]).add_(negative)
    return logits.nan_to_num_(nan=REMOVED, posinf=LARGEST, neginf=REMOVED)


class Sampler:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def sample(self, logits: Tensor, rows: list[Row]) -> list[Drawn]:
        """`logits` may be overwritten."""
        return [Drawn.read(row) for row in self.draw(logits, rows).tolist()]

    def draw(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """Like `sample`, but the result stays on the device, as a token id and a probability for each row.

        Even a row with a NaN gets an id within the vocabulary.
        """
        return self._kernels.sample(self._edited(logits, rows), [row.settings for row in rows])

    def run_chain(self, logits: Tensor, rows: list[Row]) -> Iterator[Candidates]:
        """Run every stage before the draw. A row may be yielded several times, and only the last one counts."""
        return self._kernels.run_filters(self._edited(logits, rows), [row.settings for row in rows])

    def _edited(self, logits: Tensor, rows: list[Row]) -> Tensor:
        """The logits after the stages that come before the filters: the restrictions, and then the edits."""
        if not any(row.allowed is not None or any(row.edits) for row in rows):
            return logits
        logits = logits.float()
        allowed = {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}
        if allowed:
            bits = upload(np.array(list(allowed.values())), logits.device)
            self._kernels.remove_disallowed(logits, upload_indices(list(allowed), logits.device), bits)
        by_stage = zip(*(row.edits for row in rows), strict=True)
        stages = [{index: edit for index, edit in enumerate(stage) if edit} for stage in by_stage if any(stage)]
        if stages:
            self._kernels.apply_edits(logits, stages)
        return logits
