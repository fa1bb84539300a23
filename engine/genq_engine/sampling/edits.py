"""Logit bias, the penalties and DRY each change a few tokens of a row, and all in the same way."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.transfer import upload

LARGEST = 3.4e38  # A live logit saturates here, so that it never turns into a removed or a broken one.


class Edit(NamedTuple):
    """Divide each token's logit by `repeat`, or multiply it if it is negative, and then subtract its amount."""

    token_ids: np.ndarray  # No id twice.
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
    edits, counts = by_row.values(), [len(edit.token_ids) for edit in by_row.values()]
    places = np.stack([np.repeat(list(by_row), counts), np.concatenate([edit.token_ids for edit in edits])])
    repeats = np.repeat([min(max(edit.repeat, 1 / LARGEST), LARGEST) for edit in edits], counts)
    amounts = np.concatenate([edit.amounts for edit in edits]).clip(-LARGEST, LARGEST)
    rows, token_ids = upload(places, logits.device)
    repeat, amount = upload(np.stack([repeats, amounts], dtype=np.float32), logits.device)
    before = logits[rows, token_ids]
    logits[rows, token_ids] = saturated(torch.where(before > 0, before / repeat, before * repeat) - amount, before)


def saturated(after: Tensor, before: Tensor) -> Tensor:
    """`after`, kept finite wherever `before` was. It is overwritten."""
    return after.clamp_(-LARGEST, LARGEST).where(before.abs() != torch.inf, before)
