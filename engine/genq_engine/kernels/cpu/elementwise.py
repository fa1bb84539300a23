"""The small steps between matrix products, each fused into one pass over a token's row."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Norm
from genq_engine.kernels.cpu.compiler import inlined, kernel, reduction
from genq_engine.kernels.cpu.simd import Pointer, exp, pointer, read, write
from genq_engine.kernels.cpu.tensors import FLOAT32, INT32, INT64, LIKE, ROW_GRAIN, Like


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    out = torch.empty_like(x)
    addresses = out.data_ptr(), x.data_ptr(), residual.data_ptr(), norm.weight.data_ptr()
    _add_norm(rows, ROW_GRAIN, *addresses, norm.epsilon, size, LIKE[x.dtype])
    return out


def gate(gate_up: Tensor) -> Tensor:
    rows, size = gate_up.shape
    out = torch.empty(rows, size // 2, dtype=gate_up.dtype)
    _gate(rows, ROW_GRAIN, out.data_ptr(), gate_up.data_ptr(), size // 2, LIKE[gate_up.dtype])
    return out


def remove_disallowed(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    size, width = logits.shape[1], allowed.shape[1]
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or width % 4 or width * 8 < size:
        raise ValueError("The logits must be rows of float32, with a bit for each in whole words.")
    addresses = logits.data_ptr(), rows.data_ptr(), allowed.data_ptr()
    _remove_disallowed(len(rows), ROW_GRAIN, *addresses, logits.stride(0), size, width)


@reduction
def _sum_of_squares(x: Pointer, size: int) -> np.float32:
    total = np.float32(0)
    for i in range(size):
        total += x[i] * x[i]
    return total


@inlined
def rms_norm(target: Pointer, x: Pointer, weight: Pointer, epsilon: float, size: int) -> None:
    scale = np.float32(1 / np.sqrt(_sum_of_squares(x, size) / size + epsilon))
    for i in range(size):
        write(target + i, x[i] * scale * weight[i])


@kernel
def _add_norm(row: int, out: int, x: int, residual: int, weight: int, epsilon: float, size: int, like: Like) -> None:
    source, total = pointer(x, like) + row * size, pointer(residual, FLOAT32) + row * size
    for i in range(size):
        total[i] += read(source + i)
    rms_norm(pointer(out, like) + row * size, total, pointer(weight, FLOAT32), epsilon, size)


@kernel
def _gate(row: int, out: int, gate_up: int, size: int, like: Like) -> None:
    source, target = pointer(gate_up, like) + row * 2 * size, pointer(out, like) + row * size
    for i in range(size):
        gate = read(source + i)
        write(target + i, gate * read(source + (size + i)) / (np.float32(1) + exp(-gate)))


@kernel
def _remove_disallowed(line: int, logits: int, rows: int, allowed: int, stride: int, size: int, width: int) -> None:
    row_of, words = pointer(rows, INT64), pointer(allowed, INT32) + line * (width // 4)
    target, removed = pointer(logits, FLOAT32) + row_of[line] * stride, np.float32(-np.inf)
    for index in range(size // 32):  # A fixed length, so that the inner loop is vectorised.
        word, run = words[index], target + 32 * index
        for bit in range(32):
            run[bit] = run[bit] if word & (1 << bit) else removed
    for token in range(size // 32 * 32, size):
        target[token] = target[token] if words[token // 32] & (1 << token % 32) else removed
