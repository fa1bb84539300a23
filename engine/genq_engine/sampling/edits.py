"""An edit changes the logits of a few tokens in a row. Logit bias, the penalties and DRY are all edits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.chain.saturation import LARGEST, saturated
from genq_engine.kernels.transfer import upload


class Edit(NamedTuple):
    """Each token's logit is divided by `repeat` (multiplied, if it is negative), and then loses its amount."""

    token_ids: np.ndarray  # Distinct.
    amounts: np.ndarray
    repeat: float = 1.0


def bias_edit(pairs: Iterable[tuple[int, float]]) -> Edit | None:
    totals: dict[int, float] = defaultdict(float)
    for token_id, bias in pairs:
        if bias:
            totals[token_id] += bias
    return Edit(np.array(list(totals)), -np.array(list(totals.values()))) if totals else None


def apply_edits(logits: Tensor, by_row: Mapping[int, Edit]) -> None:
    """Change float32 logits in place, with the same few calls however many rows there are."""
    if not by_row:
        return
    edits = by_row.values()
    counts = [len(edit.token_ids) for edit in edits]
    indices = np.stack([np.repeat(list(by_row), counts), np.concatenate([edit.token_ids for edit in edits])])
    repeats = np.repeat([min(max(edit.repeat, 1 / LARGEST), LARGEST) for edit in edits], counts)
    amounts = np.concatenate([edit.amounts for edit in edits]).clip(-LARGEST, LARGEST)
    rows, token_ids = upload(indices, logits.device)
    repeat, amount = upload(np.stack([repeats, amounts], dtype=np.float32), logits.device)
    before = logits[rows, token_ids]
    after = torch.where(before > 0, before / repeat, before * repeat) - amount
    logits[rows, token_ids] = saturated(after, before)
