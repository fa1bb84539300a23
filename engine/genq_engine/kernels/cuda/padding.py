"""Puts a batch into buffers that never move, padded to one of a few sizes, since a graph fixes shapes and addresses."""

import torch

from genq_engine.kernels.batch import Batch
from genq_engine.kernels.cuda.cache import NO_SLOT


def bucket_sizes(most_tokens: int) -> list[int]:
    """Padding costs little while a step's time goes on reading the weights, and more after that."""
    sizes = [1]
    while (last := sizes[-1]) < most_tokens:
        sizes.append(last + (last if last < 16 else 16 if last < 64 else 32 if last < 256 else 64))
    return sizes


class PaddedBatch:
    """`batch` has `size` tokens, spans and rows of logits. Until it is filled, all of it is padding.

    The padding is one more span, whose tokens have no slot, and then empty spans.
    """

    def __init__(self, size: int, block_tables: torch.Tensor) -> None:
        """Batches of several sizes may share `block_tables`. Its stale entries are never read."""
        self._blank = torch.zeros(6, size + 1, dtype=torch.int64, device=block_tables.device)
        self._blank[2], self._blank[4, 1:] = NO_SLOT, size
        self._buffer = self._blank.clone()
        token_ids, positions, slots, token_spans, _, logit_rows = self._buffer[:, :size]
        self.batch = Batch(token_ids, positions, slots, token_spans, self._buffer[4], block_tables[:size], logit_rows)

    def fill(self, batch: Batch) -> None:
        padded, (spans, width) = self.batch, batch.block_tables.shape
        self._buffer.copy_(self._blank)
        for name in ("token_ids", "positions", "slots", "token_spans", "span_starts", "logit_rows"):
            given = getattr(batch, name)
            getattr(padded, name)[: len(given)].copy_(given)
        padded.token_spans[len(batch.token_ids) :].fill_(spans)
        padded.block_tables[:spans, :width].copy_(batch.block_tables)
