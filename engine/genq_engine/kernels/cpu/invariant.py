"""Stand-ins for the torch functions that round a token's values differently in different batches.

torch computes most of a tensor with vector code, and the last few elements of each thread's share with scalar code.
For the functions here, the two give different bits. Its matrix products also order their sums by the number of rows.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.cpu.compiler import reduction
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import Pointer, exp, pointer, read, write
from genq_engine.kernels.cpu.tensors import FLOAT32, LIKE, ROW_GRAIN, Like

# GELU's tanh form is x * sigmoid(slope * x + cubic * x**3).
_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_SLOPE
_BAND_ROWS = 16  # This many input rows stay in the CPU's cache while the weight goes by.
_OUTPUT_GRAIN = 32


def stand_in_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Tensor] | None:
    """The function to call in place of torch's, or None if torch's is batch-invariant on these arguments."""
    name = function.__name__
    if name == "rsqrt" and arguments[0].dtype.itemsize == 2:
        return rsqrt
    if name == "mul" and all(torch.is_tensor(factor) and factor.is_complex() for factor in arguments):
        return complex_product
    return _STAND_INS.get(name)


def sigmoid(x: Tensor) -> Tensor:
    return _logistic(x, slope=1.0, cubic=0.0, times_x=False)


def silu(x: Tensor, inplace: bool = False) -> Tensor:
    out = _logistic(x, slope=1.0, cubic=0.0, times_x=True)
    return x.copy_(out) if inplace else out


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return _logistic(x, _GELU_SLOPE, _GELU_CUBIC, times_x=True)
    wide = x.float()
    return (wide * math.sqrt(0.5)).erf_().add_(1).mul_(0.5).mul_(wide).to(x.dtype)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = x.float() * beta
    return torch.where(scaled > threshold, x, (scaled.exp().log1p_() / beta).to(x.dtype))


def mish(x: Tensor, inplace: bool = False) -> Tensor:
    wide = x.float()
    out = softplus(wide).tanh_().mul_(wide).to(x.dtype)
    return x.copy_(out) if inplace else out


def rsqrt(x: Tensor) -> Tensor:
    return x.float().rsqrt().to(x.dtype)


def complex_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a weight that cannot be packed ahead of time, such as one that a router converts to float32 in every call."""
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs:
        raise ValueError(f"This layer takes {inputs} inputs, not {x.shape[-1]}.")
    source, weight = x.float().contiguous(), weight.contiguous()
    rows = x.numel() // inputs
    out = source.new_empty(*x.shape[:-1], outputs)
    bands = -(-rows // _BAND_ROWS)
    addresses = out.data_ptr(), source.data_ptr(), weight.data_ptr()
    _multiply_band(bands * outputs, _OUTPUT_GRAIN, *addresses, rows, inputs, outputs, LIKE[weight.dtype])
    return (out if bias is None else out.add_(bias)).to(x.dtype)


_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": gelu,
    "softplus": softplus,
    "mish": mish,
    "linear": linear,
}


def _logistic(x: Tensor, slope: float, cubic: float, times_x: bool) -> Tensor:
    """sigmoid(slope * x + cubic * x**3), which may be multiplied by x."""
    source = x.contiguous()
    out = torch.empty_like(source)
    size = x.shape[-1] if x.dim() else 1
    formula = np.float32(slope), np.float32(cubic), int(times_x)
    _logistic_row(
        x.numel() // max(size, 1), ROW_GRAIN, out.data_ptr(), source.data_ptr(), size, *formula, LIKE[x.dtype]
    )
    return out


@kernel
def _logistic_row(
    row: int, out: int, x: int, size: int, slope: np.float32, cubic: np.float32, times_x: int, like: Like
) -> None:
    source, target = pointer(x, like) + row * size, pointer(out, like) + row * size
    one = np.float32(1)
    for i in range(size):
        value = read(source + i)
        exponent = value * (slope + cubic * value * value)
        write(target + i, (value if times_x else one) / (one + exp(-exponent)))


@reduction
def _dot(x: Pointer, weights: Pointer, size: int) -> np.float32:
    total = np.float32(0)
    for i in range(size):
        total += x[i] * read(weights + i)
    return total


@kernel
def _multiply_band(task: int, out: int, x: int, weight: int, rows: int, inputs: int, outputs: int, like: Like) -> None:
    """A task computes one output for one band of rows."""
    band, output = divmod(task, outputs)
    weights = pointer(weight, like) + output * inputs
    target = pointer(out, FLOAT32) + output
    for row in range(band * _BAND_ROWS, min((band + 1) * _BAND_ROWS, rows)):
        target[row * outputs] = _dot(pointer(x, FLOAT32) + row * inputs, weights, inputs)
