"""Kernels that the engine does not use, timed against those that it does."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.roofline import seconds
from benchmarks.gpu.shapes import Shape
from benchmarks.report import table
from genq_engine.kernels import Kernels, choose_kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, Span
from genq_engine.kernels.cuda.check import is_close

Run = Callable[[], Tensor]

_OUTPUTS, _INPUTS = 8, 512  # The part of a weight that a program reads at a time.


@torch.inference_mode()
def compare(plan: Plan) -> str:
    with ExitStack() as stack:
        if plan.is_dry:
            from tests.gpu.backends import Interpreter

            kernels = stack.enter_context(Interpreter.open()).kernels(torch.float16)
        else:
            kernels = choose_kernels(torch.device(plan.device), torch.bfloat16)
        rows = []
        for name, shape in plan.shapes.items():
            for length in (plan.prefill // 4, plan.prefill):
                rows.append([f"{name}, attention over {length:,} new tokens", *_attention(kernels, shape, length)])
            for part, size in shape.projections.items():
                rows += ([f"{name}, {part}, batch of {count}", *_product(kernels, size, count)] for count in (1, 4))
    return table(["Kernel", "In use", "Rival", "Rival's speed"], rows)


def matrix_vector(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    _matrix_vector[(len(x), triton.cdiv(len(weight), _OUTPUTS))](out, x, weight, *weight.shape, _OUTPUTS, _INPUTS)
    return out


@triton.jit
def _matrix_vector(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    row, lines = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros([OUTPUTS, INPUTS], tl.float32)
    for first in range(0, inputs, INPUTS):
        columns = first + tl.arange(0, INPUTS)[None, :]
        part = tl.load(weight + lines[:, None] * inputs + columns, (lines[:, None] < outputs) & (columns < inputs), 0.0)
        sums += part.to(tl.float32) * tl.load(x + row * inputs + columns, columns < inputs, 0.0).to(tl.float32)
    tl.store(out + row * outputs + lines, tl.sum(sums, 1), lines < outputs)


def _attention(kernels: Kernels, shape: Shape, length: int) -> list[str]:
    """Flash is given keys that are already gathered, which is its best case."""
    layer = AttentionLayer(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim**-0.5)
    blocks = torch.randperm(-(-length // kernels.block_size)).tolist()
    batch = Batch.pack([Span([0] * length, 0, blocks, 1)], kernels.block_size, kernels.device)
    parts = [_random(kernels, length, heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    kernels.store(parts[1], parts[2], layer, cache := kernels.new_cache(layer, len(blocks)), batch)
    by_head = [part.transpose(0, 1)[None] for part in parts]

    def flash() -> Tensor:
        return functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _race(kernels, "paged", lambda: kernels.attend(parts[0], layer, cache, batch), "torch's flash", flash)


def _product(kernels: Kernels, size: tuple[int, int], rows: int) -> list[str]:
    weight, x = _random(kernels, *size), _random(kernels, rows, size[1])
    return _race(kernels, "cuBLAS", lambda: functional.linear(x, weight), "Triton", lambda: matrix_vector(x, weight))


def _race(kernels: Kernels, our_name: str, ours: Run, their_name: str, theirs: Run) -> list[str]:
    if not is_close(theirs(), ours()):
        raise BenchmarkError(f"{our_name} and {their_name} give different results")
    our_time, their_time = (seconds(run, kernels.device.type) for run in (ours, theirs))
    cells = f"{our_name}, {our_time * 1e6:.1f} µs", f"{their_name}, {their_time * 1e6:.1f} µs"
    return [*cells, f"{our_time / their_time:.2f}x"]


def _random(kernels: Kernels, *size: int) -> Tensor:
    return torch.randn(size, dtype=kernels.dtype, device=kernels.device)
