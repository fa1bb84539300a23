"""The kernels that change logits in place before the filters run: restrictions and edits."""

import math

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.chain.edits import JoinedEdits
from genq_engine.kernels.chain.saturation import LARGEST, REMOVED
from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import pointer
from genq_engine.kernels.cpu.tensors import FLOAT32, INT32, INT64, ROW_GRAIN

_REMOVED, _LARGEST = np.float32(REMOVED), np.float32(LARGEST)


def remove_disallowed(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    size, width = logits.shape[1], allowed.shape[1]
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or width % 4 or width * 8 < size:
        raise ValueError("The logits must be rows of float32, and each mask must cover a row in whole 32-bit words.")
    addresses = logits.data_ptr(), rows.data_ptr(), allowed.data_ptr()
    _remove_disallowed(len(rows), ROW_GRAIN, *addresses, logits.stride(0), size, width // 4)


def apply_edits(logits: Tensor, edits: JoinedEdits) -> None:
    if logits.dtype != torch.float32 or logits.stride(1) != 1:
        raise ValueError("The logits must be rows of float32.")
    last_row, last_id = edits.places.view(np.uint64).max(axis=1, initial=0).tolist()  # A negative id becomes huge.
    if last_row >= logits.shape[0] or last_id >= logits.shape[1]:
        raise ValueError(f"An edit lies outside the logits, whose shape is {tuple(logits.shape)}.")
    addresses = logits.data_ptr(), edits.places.ctypes.data, edits.numbers.ctypes.data
    _apply_edits(1, 1, *addresses, logits.stride(0), edits.places.shape[1])


@kernel
def _remove_disallowed(mask: int, logits: int, rows: int, allowed: int, stride: int, size: int, width: int) -> None:
    row_of = pointer(rows, INT64)
    words = pointer(allowed, INT32) + mask * width
    target = pointer(logits, FLOAT32) + row_of[mask] * stride
    for index in range(size // 32):  # A fixed length, so that the inner loop is vectorised.
        word, run = words[index], target + 32 * index
        for bit in range(32):
            run[bit] = run[bit] if word & (1 << bit) else _REMOVED
    for token in range(size // 32 * 32, size):
        target[token] = target[token] if words[token // 32] & (1 << token % 32) else _REMOVED


@kernel
def _apply_edits(_task: int, logits: int, places: int, numbers: int, stride: int, count: int) -> None:
    """One task applies them all, because several stages may edit the same logit and their order matters."""
    rows, repeats = pointer(places, INT64), pointer(numbers, FLOAT32)
    token_ids, amounts = rows + count, repeats + count
    for i in range(count):
        target = pointer(logits, FLOAT32) + (rows[i] * stride + token_ids[i])
        before = target[0]
        if math.isfinite(before):
            penalised = before / repeats[i] if before > 0 else before * repeats[i]
            target[0] = saturated(penalised - amounts[i])


@inlined
def saturated(logit: np.float32) -> np.float32:
    return _LARGEST if logit > _LARGEST else -_LARGEST if logit < -_LARGEST else logit
