"""Linear layers, and embeddings that are read from a linear layer's weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.kernels.cpu.elementwise import copy_rows
from genq_engine.kernels.cpu.inner_loop import Layout
from genq_engine.kernels.cpu.launch import each_row, row_kernel
from genq_engine.kernels.cpu.simd import pointer, read
from genq_engine.kernels.cpu.targets import Target
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like, empty, large_empty
from genq_engine.kernels.cpu.tiles import (
    TILE_ROWS,
    Tiles,
    compiled_tiles,
    multiply,
    packed_index,
    padded_depth,
    widest_panel,
)

_BAND_ROWS = 16 * TILE_ROWS  # A band of input rows is small enough to stay in the CPU's cache.
_PREFETCH_AHEAD = 1024  # Elements.


@dataclass(frozen=True)
class _Split:
    """A task multiplies one band of rows by one group of panels."""

    tiles: Tiles
    panels: int

    def __call__(self, rows: int) -> tuple[int, ...]:
        bands = -(-rows // _BAND_ROWS)
        groups = -(-self.panels // self.tiles.most_panels(max(rows, 1)))
        threads = torch.get_num_threads()
        groups = min(-(-groups // threads) * threads, self.panels)  # So that every thread gets as many.
        return bands * groups, 1, rows, bands, groups


class PackedLinear:
    """Stores the weight in panels of outputs, in the order in which the inner loop reads them."""

    def __init__(self, weight: Tensor, bias: Tensor | None, target: Target) -> None:
        self._outputs, self._inputs = weight.shape
        self._layout = layout = Layout(target, weight.dtype, widest_panel(target))
        self._panels = _pack(weight, layout)
        self._width = len(self._panels) * layout.panel_width
        self._bias = torch.zeros(self._width, dtype=torch.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias
        tiles = compiled_tiles(layout, scattered=False)
        self._split = _Split(tiles, len(self._panels))
        self._left_dtype = layout.left_dtype
        self._constants = (
            tiles.address, LIKE[layout.left_dtype], self._inputs,
            self._panels.data_ptr(), LIKE[weight.dtype], len(self._panels), layout.panel_width, self._bias.data_ptr(),
        )  # fmt: skip

    def __call__(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"This layer takes {self._inputs} inputs, not {inputs}.")
        left = x.contiguous()
        if x.dtype != self._left_dtype:
            left = copy_rows(left, inputs, self._left_dtype)
        out = empty((*leading, self._width), torch.float32)
        _multiply(self._split, x.numel() // inputs, out.data_ptr(), left.data_ptr(), *self._constants)
        if self._width != self._outputs or x.dtype != torch.float32:
            return copy_rows(out, self._outputs, x.dtype)
        return out

    def weight_rows(self, indices: Tensor) -> Tensor:
        """Rows of the original weight, as float32."""
        out = empty((len(indices), self._inputs), torch.float32)
        panels = self._panels.data_ptr(), LIKE[self._layout.dtype], self._layout.panel_width
        _unpack_row(each_row, len(indices), out.data_ptr(), indices.data_ptr(), self._inputs, *panels)
        return out


def _pack(weight: Tensor, layout: Layout) -> Tensor:
    """[outputs, inputs] becomes [panels, inputs / packing, panel_width, packing], padded with zeros."""
    outputs, inputs = weight.shape
    width, packing = layout.panel_width, layout.packing
    panels = large_empty((-(-outputs // width), -(-inputs // packing), width, packing), weight.dtype)
    if inputs % packing:
        weight = functional.pad(weight, (0, -inputs % packing))
    # The last panel is padded on its own, because padding the whole weight would copy it.
    whole = outputs // width * width
    last = functional.pad(weight[whole:], (0, 0, 0, -outputs % width))
    for target, source in ((panels[: whole // width], weight[:whole]), (panels[whole // width :], last)):
        target.copy_(source.reshape(len(target), width, panels.shape[1], packing).transpose(1, 2))
    return panels


@row_kernel
def _multiply(
    task: int, rows: int, bands: int, groups: int,
    out: int, x: int, tiles: int, x_like: Like, inputs: int,
    weights: int, like: Like, panels: int, panel_width: int, bias: int,
) -> None:  # fmt: skip
    """The panels are divided evenly among the groups, and the rows among the tiles."""
    band, group = divmod(task, groups)
    first_panel = panels * group // groups
    group_panels = panels * (group + 1) // groups - first_panel
    panel_size = padded_depth(pointer(weights, like), inputs) * panel_width
    right = pointer(weights, like) + first_panel * panel_size
    column = first_panel * panel_width
    width = panels * panel_width

    tile_count = -(-rows // TILE_ROWS)
    first_tile = tile_count * band // bands
    for tile in range(first_tile, tile_count * (band + 1) // bands):
        row = rows * tile // tile_count
        tile_rows = rows * (tile + 1) // tile_count - row
        # After the first tile, this panel is in the cache, so the other tiles prefetch the next one.
        upcoming = right + (_PREFETCH_AHEAD if tile == first_tile else panel_size)
        multiply(
            tiles, tile_rows, group_panels,
            pointer(out, FLOAT32) + (row * width + column), width, pointer(bias, FLOAT32) + column, 0,
            pointer(x, x_like) + row * inputs, inputs, right, panel_size, inputs, upcoming,
        )  # fmt: skip


@row_kernel
def _unpack_row(row: int, out: int, indices: int, inputs: int, weights: int, like: Like, panel_width: int) -> None:
    panel_index, column = divmod(pointer(indices, INT64)[row], panel_width)
    panel = pointer(weights, like) + panel_index * padded_depth(pointer(weights, like), inputs) * panel_width
    target = pointer(out, FLOAT32) + row * inputs
    for i in range(inputs):
        target[i] = read(panel + packed_index(panel, i, column, panel_width))
