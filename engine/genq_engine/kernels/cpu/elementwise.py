"""The small operations between matrix products, each fused into one pass over a token's row."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Norm
from genq_engine.kernels.cpu.compiler import inlined, reduction
from genq_engine.kernels.cpu.launch import each_row, row_kernel
from genq_engine.kernels.cpu.simd import Pointer, exp, pointer, read, write
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like, empty


def zeros_like(x: Tensor) -> Tensor:
    out = empty(x.shape, torch.float32)
    _zero(each_row, len(x), out.data_ptr(), x.shape[1])
    return out


def copy_rows(x: Tensor, size: int, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """The first `size` elements of each row, or of the rows at `indices`, as `dtype`."""
    *leading, stride = x.shape
    out = empty((*leading, size) if indices is None else (len(indices), size), dtype)
    source = x.data_ptr(), LIKE[x.dtype], stride, 0 if indices is None else indices.data_ptr()
    _copy(each_row, out.numel() // size, out.data_ptr(), LIKE[dtype], size, *source)
    return out


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    out = empty(x.shape, x.dtype)
    addresses = out.data_ptr(), x.data_ptr(), residual.data_ptr(), norm.weight.data_ptr()
    _add_norm(each_row, rows, *addresses, norm.epsilon, size, LIKE[x.dtype])
    return out


def gate(gate_up: Tensor) -> Tensor:
    rows, size = gate_up.shape
    out = empty((rows, size // 2), gate_up.dtype)
    _gate(each_row, rows, out.data_ptr(), gate_up.data_ptr(), size // 2, LIKE[gate_up.dtype])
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


@row_kernel
def _zero(row: int, out: int, size: int) -> None:
    target = pointer(out, FLOAT32) + row * size
    for i in range(size):
        target[i] = np.float32(0)


@row_kernel
def _copy(row: int, out: int, like: Like, size: int, x: int, x_like: Like, stride: int, indices: int) -> None:
    source = pointer(x, x_like) + (pointer(indices, INT64)[row] if indices else row) * stride
    target = pointer(out, like) + row * size
    for i in range(size):
        write(target + i, read(source + i))


@row_kernel
def _add_norm(row: int, out: int, x: int, residual: int, weight: int, epsilon: float, size: int, like: Like) -> None:
    source, total = pointer(x, like) + row * size, pointer(residual, FLOAT32) + row * size
    for i in range(size):
        total[i] += read(source + i)
    rms_norm(pointer(out, like) + row * size, total, pointer(weight, FLOAT32), epsilon, size)


@row_kernel
def _gate(row: int, out: int, gate_up: int, size: int, like: Like) -> None:
    source, target = pointer(gate_up, like) + row * 2 * size, pointer(out, like) + row * size
    for i in range(size):
        gate = read(source + i)
        write(target + i, gate * read(source + (size + i)) / (np.float32(1) + exp(-gate)))
