"""The small steps between matrix products, each fused into one pass over a token's row."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Norm
from genq_engine.kernels.cpu.compiler import inlined, kernel, reduction
from genq_engine.kernels.cpu.simd import Pointer, exp, pointer, read, write
from genq_engine.kernels.cpu.tensors import FLOAT32, LIKE, ROW_GRAIN, Like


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
