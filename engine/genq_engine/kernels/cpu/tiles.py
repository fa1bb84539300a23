"""The inner loop of every matrix product here: up to six rows times LANES columns, summed in registers.

Each output is summed in one fixed order, so a token's result does not depend on what shares its batch.
"""

from collections.abc import Callable
from typing import Any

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
def tile_of(row: Vector) -> Tile:
    return row, row, row, row, row, row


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
def multiply(rows: int, tile: Tile, a: Pointer, a_stride: int, b: Pointer, depth: int, upcoming: Pointer) -> Tile:
    """`tile` plus a[rows, depth] @ b[depth, LANES], while fetching as much again from `upcoming`."""
    c0, c1, c2, c3, c4, c5 = tile
    for k in range(depth):
        prefetch(upcoming + k * LANES)
        column = load(b + k * LANES)
        c0 = fma(splat(a[k]), column, c0)
        if rows > 1:
            c1 = fma(splat(a[a_stride + k]), column, c1)
        if rows > 2:
            c2 = fma(splat(a[2 * a_stride + k]), column, c2)
        if rows > 3:
            c3 = fma(splat(a[3 * a_stride + k]), column, c3)
        if rows > 4:
            c4 = fma(splat(a[4 * a_stride + k]), column, c4)
        if rows > 5:
            c5 = fma(splat(a[5 * a_stride + k]), column, c5)
    return c0, c1, c2, c3, c4, c5
