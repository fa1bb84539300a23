"""Logit bias, from a job or from a model's generation config."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from genq_engine.kernels.chain.edits import Edit


def bias_edit(pairs: Iterable[tuple[int, float]]) -> Edit | None:
    totals: dict[int, float] = defaultdict(float)
    for token_id, bias in pairs:
        if bias:
            totals[token_id] += bias
    return Edit(np.array(list(totals)), -np.array(list(totals.values()))) if totals else None
