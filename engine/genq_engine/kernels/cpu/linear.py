"""Linear layers with bfloat16 or float32 weights and float32 arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import LANES, Pointer, load, pointer, store
from genq_engine.kernels.cpu.tensors import FLOAT32, LIKE, ROW_GRAIN, Like, empty, large_empty
from genq_engine.kernels.cpu.tiles import TILE_ROWS, Tile, for_each_height, multiply, zero_tile

_BAND_ROWS = 16 * TILE_ROWS  # A band of input rows is small enough to stay in the CPU's cache.
_PANELS_AT_ONCE = (0, 4, 3)  # Indexed by the number of rows. Only one row or two use it.
_PREFETCH_AHEAD = 512


class PackedLinear:
    """Stores the weight as panels of LANES outputs each, in the order in which `tiles.multiply` reads them."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._outputs, self._inputs = weight.shape
        self._width = max(-(-self._outputs // LANES), *_PANELS_AT_ONCE) * LANES
        padding = self._width - self._outputs
        padded = functional.pad(weight, (0, 0, 0, padding)) if padding else weight
        halves = 2 if weight.dtype == torch.bfloat16 else 1  # See `simd.lane_offset`.
        panels = padded.unflatten(0, (-1, halves, LANES // halves)).permute(0, 3, 2, 1)
        self._panels = large_empty(panels.shape, weight.dtype).copy_(panels)
        self._bias = torch.zeros(self._width, dtype=torch.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias
        self._constants = (self._panels.data_ptr(), self._bias.data_ptr(), LIKE[weight.dtype])

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"This layer takes {self._inputs} inputs, not {inputs}.")
        source = x.float().contiguous()
        rows = x.numel() // inputs
        out = empty((*leading, self._width), torch.float32)
        arguments = out.data_ptr(), source.data_ptr(), rows, inputs, self._width, *self._constants
        if 0 < rows < len(_PANELS_AT_ONCE):
            _few_rows(-(-self._width // (_PANELS_AT_ONCE[rows] * LANES)), 1, *arguments)
        else:
            bands = -(-rows // _BAND_ROWS)
            _many_rows(bands * (self._width // LANES), 2, bands, *arguments)
        if self._width != self._outputs:
            padded = out
            out = empty((*leading, self._outputs), torch.float32)
            _trim(rows, ROW_GRAIN, out.data_ptr(), self._outputs, padded.data_ptr(), self._width)
        return out if x.dtype is torch.float32 else out.to(x.dtype)


@kernel
def _trim(row: int, out: int, size: int, padded: int, width: int) -> None:
    source, target = pointer(padded, FLOAT32) + row * width, pointer(out, FLOAT32) + row * size
    for i in range(size):
        target[i] = source[i]


@kernel
def _many_rows(
    task: int,
    bands: int,
    out: int,
    x: int,
    rows: int,
    inputs: int,
    width: int,
    panels: int,
    bias: int,
    like: Like,
) -> None:
    """A task multiplies one band of rows by one panel. The rows are divided evenly among the tiles."""
    band, panel = divmod(task, width // LANES)
    column = panel * LANES
    weights = pointer(panels, like) + column * inputs
    tiles = -(-rows // TILE_ROWS)
    first_tile = tiles * band // bands
    for tile in range(first_tile, tiles * (band + 1) // bands):
        row = rows * tile // tiles
        _multiply_tile(
            rows * (tile + 1) // tiles - row,
            pointer(out, FLOAT32) + (row * width + column),
            width,
            pointer(x, FLOAT32) + row * inputs,
            inputs,
            weights,
            pointer(bias, FLOAT32) + column,
            weights + (_PREFETCH_AHEAD if tile == first_tile else inputs * LANES),
        )


@for_each_height
def _multiply_tile(
    rows: int, out: Pointer, width: int, x: Pointer, inputs: int, weights: Pointer, bias: Pointer, upcoming: Pointer
) -> None:
    tile = multiply(rows, 1, zero_tile(), x, inputs, weights, inputs, upcoming)
    _store_with_bias(rows, 1, out, width, tile, bias)


@inlined
def _store_with_bias(rows: int, panels: int, out: Pointer, width: int, tile: Tile, bias: Pointer) -> None:
    for n in range(rows * panels):
        column = n % panels * LANES
        store(out + (n // panels * width + column), tile[n] + load(bias + column))


@kernel
def _few_rows(
    task: int, out: int, x: int, rows: int, inputs: int, width: int, panels: int, bias: int, like: Like
) -> None:
    """With few rows, memory bandwidth is the limit, and reading several panels side by side is faster."""
    task_columns = _PANELS_AT_ONCE[rows] * LANES
    # The last task may repeat some of its neighbour's work.
    column = min(task * task_columns, width - task_columns)
    weights = pointer(panels, like) + column * inputs
    _multiply_panels(
        rows,
        pointer(out, FLOAT32) + column,
        width,
        pointer(x, FLOAT32),
        inputs,
        weights,
        pointer(bias, FLOAT32) + column,
    )


@for_each_height
def _multiply_panels(
    rows: int, out: Pointer, width: int, x: Pointer, inputs: int, weights: Pointer, bias: Pointer
) -> None:
    if rows < len(_PANELS_AT_ONCE):
        panels = _PANELS_AT_ONCE[rows]
        tile = multiply(rows, panels, zero_tile(), x, inputs, weights, inputs, weights + _PREFETCH_AHEAD)
        _store_with_bias(rows, panels, out, width, tile, bias)
