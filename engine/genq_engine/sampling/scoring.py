"""Log-probabilities under the model's raw distribution, before guidance or any stage has touched it."""

import math
from collections.abc import Sequence

from torch import Tensor

from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.kernels import Kernels
from genq_engine.kernels.transfer import upload_indices
from genq_protocol.logprobs import Logprob, TopLogprob


class Scorer:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self._kernels = kernels
        self._describe = vocabulary.describe

    def score(self, logits: Tensor, token_ids: Sequence[int], top_counts: Sequence[int]) -> list[Logprob | None]:
        """Each row's entry for its token, or None if the row held a NaN."""
        table = self.measure(logits, upload_indices(token_ids, logits.device), max(top_counts))
        return list(map(self.entry, table.tolist(), top_counts))

    def measure(self, logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
        """The part of `score` that runs on the device. `Kernels.log_probabilities` describes the result."""
        return self._kernels.log_probabilities(logits, token_ids, min(max(1, top_count), logits.shape[1]))

    def entry(self, row: list[float], top_count: int) -> Logprob | None:
        """Read one row of the result of `measure`. Returns None if the logits held a NaN."""
        half = len(row) // 2
        ids = list(map(int, row[:half]))
        values = row[half:]
        if any(map(math.isnan, values)):
            return None
        best = zip(ids[1 : top_count + 1], values[1:], strict=False)
        top = [TopLogprob(**self._describe(token_id), logprob=value) for token_id, value in best]
        return Logprob(**self._describe(ids[0]), logprob=values[0], top=top)
