"""The small operations between matrix products, each fused into one pass over a token's row."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Norm
from genq_engine.kernels.cpu.compiler import inlined, reduction
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import Pointer, exp, pointer, read, write
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, ROW_GRAIN, Like, empty


def embed(table: Tensor, token_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = len(token_ids), table.shape[1]
    out, residual = empty(shape, dtype), empty(shape, torch.float32)
    addresses = out.data_ptr(), residual.data_ptr(), table.data_ptr(), token_ids.data_ptr()
    _embed(shape[0], ROW_GRAIN, *addresses, shape[1], LIKE[dtype], LIKE[table.dtype])
    return out, residual


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    out = empty(x.shape, x.dtype)
    addresses = out.data_ptr(), x.data_ptr(), residual.data_ptr(), norm.weight.data_ptr()
    _add_norm(rows, ROW_GRAIN, *addresses, norm.epsilon, size, LIKE[x.dtype])
    return out


def gate(gate_up: Tensor) -> Tensor:
    rows, size = gate_up.shape
    out = empty((rows, size // 2), gate_up.dtype)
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
def _embed(row: int, out: int, residual: int, table: int, ids: int, size: int, like: Like, table_like: Like) -> None:
    source = pointer(table, table_like) + pointer(ids, INT64)[row] * size
    target, total = pointer(out, like) + row * size, pointer(residual, FLOAT32) + row * size
    for i in range(size):
        write(target + i, read(source + i))
        total[i] = np.float32(0)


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
