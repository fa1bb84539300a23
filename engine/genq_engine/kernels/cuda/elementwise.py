"""Add-and-norm and the gated activation, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from genq_engine.kernels.batch import Norm

_GATE_RUN = 1024


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    out = torch.empty_like(x)
    padded = triton.next_power_of_2(size)
    if rows:
        warps = min(max(padded // 512, 1), 16)
        _add_norm[(rows,)](out, x, residual, norm.weight, norm.epsilon, size, padded, num_warps=warps)
    return out


def gate(gate_up: Tensor) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    if rows:
        _gate[(rows, triton.cdiv(size, _GATE_RUN))](out, gate_up, size, _GATE_RUN)
    return out


@triton.jit
def _add_norm(
    out: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor, epsilon: tl.tensor,
    size: tl.tensor, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    offsets = tl.program_id(0).to(tl.int64) * size + columns
    mask = columns < size
    total = tl.load(residual + offsets, mask, 0.0) + tl.load(x + offsets, mask, 0.0).to(tl.float32)
    tl.store(residual + offsets, total, mask)
    scale = tl.rsqrt(tl.sum(total * total, 0) / size + epsilon)
    tl.store(out + offsets, total * scale * tl.load(weight + columns, mask, 0.0), mask)


@triton.jit
def _gate(out: tl.tensor, gate_up: tl.tensor, size: tl.tensor, RUN: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * RUN + tl.arange(0, RUN)
    source = gate_up + 2 * row * size + columns
    mask = columns < size
    gate = tl.load(source, mask, 0.0).to(tl.float32)
    up = tl.load(source + size, mask, 0.0).to(tl.float32)
    tl.store(out + row * size + columns, gate / (1 + tl.exp(-gate)) * up, mask)
