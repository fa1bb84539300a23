"""The least time that a card could take over a run, from its measured bandwidth and matrix rate."""

import time
from collections.abc import Callable
from typing import NamedTuple, Self

import torch

from benchmarks.gpu.shapes import Shape

_BFLOAT16_BYTES = 2


def seconds(run: Callable[[], object], device: str) -> float:
    """On a card, the median by its own clock, with its L2 cache cleared each time."""
    if device != "cpu":
        from triton.testing import do_bench

        return do_bench(run, return_mode="median") / 1000
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Step(NamedTuple):
    tokens: int
    logit_rows: int
    cached: int  # Tokens whose keys and values are read.
    pairs: int  # How many pairs of a query and a key the attention computes.

    @classmethod
    def of(cls, spans: list[tuple[int, int]], logit_rows: int) -> Self:
        """Each span is its start and its length."""
        pairs = sum(start * length + length * (length + 1) // 2 for start, length in spans)
        return cls(sum(length for _, length in spans), logit_rows, sum(map(sum, spans)), pairs)

    def bytes_read(self, shape: Shape) -> int:
        cache = self.cached * 2 * shape.kv_heads * shape.head_dim * shape.layers
        head = shape.vocabulary * shape.hidden if self.logit_rows else 0
        return (_layer_weights(shape) + head + cache) * _BFLOAT16_BYTES

    def operations(self, shape: Shape) -> int:
        attention = 2 * self.pairs * shape.heads * shape.head_dim * shape.layers
        head = self.logit_rows * shape.vocabulary * shape.hidden
        return 2 * (self.tokens * _layer_weights(shape) + head + attention)


class Ceilings(NamedTuple):
    bytes_a_second: float
    operations_a_second: float

    @classmethod
    def measure(cls, device: str, side: int) -> Self:
        source, target = torch.randn(2, 8, side, side, dtype=torch.bfloat16, device=device)
        copying = seconds(lambda: target.copy_(source), device)
        return cls(2 * source.nbytes / copying, 2 * side**3 / seconds(lambda: source[0] @ source[1], device))

    def least_seconds(self, steps: list[Step], shape: Shape) -> float:
        return sum(
            max(step.bytes_read(shape) / self.bytes_a_second, step.operations(shape) / self.operations_a_second)
            for step in steps
        )


def _layer_weights(shape: Shape) -> int:
    return shape.layers * sum(outputs * inputs for outputs, inputs in shape.projections.values())
