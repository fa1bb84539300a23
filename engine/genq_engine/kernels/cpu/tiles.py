"""The inner loop of every matrix product on the CPU. It sums a tile, of up to six output vectors, in registers.

Each output is summed in one fixed order, so a token's result does not depend on what shares its batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.simd import LANES, Pointer, Vector, fma, load, prefetch, splat, store

TILE_ROWS = 6  # Twelve accumulators and their operands fill AVX2's sixteen registers.

Tile = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


def for_each_height(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(rows, ...)` once for each number of rows, so that its `if rows > n` tests vanish."""
    body = inlined(function)

    def choose(rows: int, *arguments: Any) -> None:
        if rows >= 6:
            body(6, *arguments)
        elif rows == 5:
            body(5, *arguments)
        elif rows == 4:
            body(4, *arguments)
        elif rows == 3:
            body(3, *arguments)
        elif rows == 2:
            body(2, *arguments)
        else:
            body(1, *arguments)

    choose.__qualname__ = f"{function.__qualname__}_for_height"
    return routine(choose)


@inlined
def zero_tile() -> Tile:
    zero = splat(np.float32(0))
    return zero, zero, zero, zero, zero, zero


@inlined
def load_tile(rows: int, source: Pointer, stride: int) -> Tile:
    last = rows - 1
    return (
        load(source),
        load(source + min(1, last) * stride),
        load(source + min(2, last) * stride),
        load(source + min(3, last) * stride),
        load(source + min(4, last) * stride),
        load(source + min(5, last) * stride),
    )


@inlined
def store_tile(rows: int, target: Pointer, stride: int, tile: Tile) -> None:
    for row in range(rows):
        store(target + row * stride, tile[row])


@inlined
def multiply(
    rows: int, panels: int, tile: Tile, a: Pointer, a_stride: int, b: Pointer, depth: int, upcoming: Pointer
) -> Tile:
    """`tile` plus a[rows, depth] @ b[panels, depth, LANES], while prefetching the size of `b` from `upcoming`.

    Vector n of the tile is row n // panels of panel n % panels. `rows` and `panels` must be compile-time constants.
    """

    def add_product(n: int, k: int, total: Vector) -> Vector:
        return fma(splat(a[n // panels * a_stride + k]), load(b + (n % panels * depth + k) * LANES), total)

    c0, c1, c2, c3, c4, c5 = tile
    for k in range(depth):
        for panel in range(panels):
            prefetch(upcoming + (panel * depth + k) * LANES)
        c0 = add_product(0, k, c0)
        if rows * panels > 1:
            c1 = add_product(1, k, c1)
        if rows * panels > 2:
            c2 = add_product(2, k, c2)
        if rows * panels > 3:
            c3 = add_product(3, k, c3)
        if rows * panels > 4:
            c4 = add_product(4, k, c4)
        if rows * panels > 5:
            c5 = add_product(5, k, c5)
    return c0, c1, c2, c3, c4, c5
