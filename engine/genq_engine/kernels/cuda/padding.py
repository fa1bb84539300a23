"""Copies a batch into buffers that never move, padded to one of a few sizes. A graph fixes shapes and addresses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import INPUTS, Batch
from genq_engine.kernels.inputs import Input, Padding, Per


def bucket_sizes(max_tokens: int) -> list[int]:
    """The numbers of tokens that get a graph, in rising order."""
    sizes = [1]
    while sizes[-1] < max_tokens:
        sizes.append(sizes[-1] + _gap_after(sizes[-1]))
    return sizes


def _gap_after(size: int) -> int:
    """Small sizes double, because a small step spends its time reading the weights and padding is nearly free."""
    if size < 16:
        return size
    if size < 64:
        return 16
    return 32 if size < 256 else 64


def new_tables(max_tokens: int, table_width: int, device: torch.device) -> dict[str, Tensor]:
    """Buffers for the inputs that have an entry for each block. They are large, so all the sizes share them."""
    shape = Per.BLOCK.largest_shape(max_tokens, table_width)
    return {
        name: torch.zeros(shape, dtype=_torch_dtype(declared), device=device)
        for name, declared in INPUTS.items()
        if declared.per is Per.BLOCK
    }


class PaddedBatch:
    """`batch` has `size` tokens, spans and rows of logits. Until the first `fill`, all of it is padding."""

    def __init__(self, size: int, tables: dict[str, Tensor]) -> None:
        self._size = size
        inputs: dict[str, Any] = {name: table[:size] for name, table in tables.items()}
        # Every other input is one row of a single buffer, so that one copy restores the padding of them all.
        names = [name for name in INPUTS if name not in tables]
        self._buffer = tables["block_tables"].new_zeros(len(names), size + 1, dtype=torch.int64)
        for name, row in zip(names, self._buffer, strict=True):
            declared = INPUTS[name]
            (length,) = declared.per.largest_shape(size)
            (empty_length,) = declared.per.largest_shape(0)  # Even an empty batch has the span boundary 0.
            inputs[name] = row.view(_torch_dtype(declared))[:length]
            inputs[name][empty_length:] = declared.padding_value(size, spans=0)
        self._blank = self._buffer.clone()
        self.batch = Batch(**inputs)

    def fill(self, batch: Batch) -> None:
        self._buffer.copy_(self._blank)
        for name, declared in INPUTS.items():
            buffer = getattr(self.batch, name)
            values = getattr(batch, name)
            if _needs_own_fill(declared) and values.shape != buffer.shape:
                buffer.fill_(declared.padding_value(self._size, len(batch.block_tables)))
            buffer[tuple(map(slice, values.shape))].copy_(values)


def _needs_own_fill(declared: Input) -> bool:
    """Whether the blank buffer cannot supply this input's padding."""
    if declared.per is Per.BLOCK:
        return declared.padding is not Padding.NEVER_READ
    return declared.padding is Padding.SPAN_COUNT


def _torch_dtype(declared: Input) -> torch.dtype:
    return torch.from_numpy(np.empty(0, declared.dtype)).dtype
