"""Compiles the inner loop for each shape of tile that fits the registers, and lets kernels call the result."""

import threading
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.inner_loop import SIGNATURE, Layout, TileShape, TileWriter
from genq_engine.kernels.cpu.simd import Pointer, address_of, instruction, pointer, types
from genq_engine.kernels.cpu.targets import HOST, Processor, Target
from genq_engine.kernels.cpu.tensors import INT64

TILE_ROWS = 6
_MAX_COLUMNS = 64  # Wider tiles would leave a small layer with too few tasks to share among threads.
_MAX_PANELS = 4
_SPARE_REGISTERS = 2  # One for the operand that is being loaded, and one for the mask that widens bfloat16.
# A table has a row for each height of tile: the most panels for that height, and then a function for each number.
_TABLE_WIDTH = 1 + _MAX_PANELS


def fits(target: Target, rows: int, columns: int) -> bool:
    vectors = columns // target.lanes
    return columns <= _MAX_COLUMNS and rows * vectors + min(rows, vectors) + _SPARE_REGISTERS <= target.registers


def widest_panel(target: Target) -> int:
    """The most columns that a tile of full height can have."""
    return max(columns for columns in (16, 32, 64) if fits(target, TILE_ROWS, columns))


def tile_shapes(layout: Layout, scattered: bool) -> list[TileShape]:
    """A short tile reads several panels side by side, which keeps more of memory's bandwidth busy.

    Prefetching does that too, but the two together slow some CPUs down. So such a tile prefetches only if the matrix
    is `scattered` in pieces that are too small for the CPU's own prefetcher.
    """
    return [
        TileShape(rows, panels, prefetches=scattered or panels == 1)
        for rows in range(1, TILE_ROWS + 1)
        for panels in range(1, _MAX_PANELS + 1)
        if fits(layout.target, rows, panels * layout.panel_width)
    ]


def optimised(layout: Layout, shapes: list[TileShape], processor: Processor) -> tuple[Any, Any]:
    """LLVM's module of tile functions, and the machine that it is optimised for."""
    source = ir.Module()
    source.triple = processor.triple
    for shape in shapes:
        TileWriter(ir.Function(source, SIGNATURE, _name(shape)), layout, shape).write()
    architecture = llvm.Target.from_triple(processor.triple)
    machine = architecture.create_target_machine(cpu=processor.name, features=processor.features, jit=True)
    module = llvm.parse_assembly(str(source), llvm.create_context())
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module, machine


class Tiles:
    """The machine code for one layout. Kernels take `address`, and pass it to `multiply`."""

    def __init__(self, layout: Layout, scattered: bool) -> None:
        shapes = tile_shapes(layout, scattered)
        self._machine_code = llvm.create_mcjit_compiler(*optimised(layout, shapes, HOST))
        self._machine_code.finalize_object()
        self._table = np.zeros((1 + TILE_ROWS, _TABLE_WIDTH), dtype=np.int64)
        for shape in shapes:
            self._table[shape.rows, 0] = shape.panels
            self._table[shape.rows, shape.panels] = self._machine_code.get_function_address(_name(shape))
        self.address: int = self._table.ctypes.data

    def most_panels(self, rows: int) -> int:
        return int(self._table[min(rows, TILE_ROWS), 0])


_cached_tiles = cache(Tiles)
_compiling = threading.Lock()


def compiled_tiles(layout: Layout, scattered: bool) -> Tiles:
    """Kernels keep only the address. If two threads compiled the same tiles, one copy would be freed while in use."""
    with _compiling:
        return _cached_tiles(layout, scattered)


def _name(shape: TileShape) -> str:
    return f"tile_{shape.rows}x{shape.panels}"


@instruction(types.int64)
def _packing(builder: Any, panel: Any) -> Any:
    """`Layout.packing`, as a constant that follows from a pointer's type."""
    return ir.IntType(64)(2 if panel.numba_type.dtype == types.uint16 else 1)


@inlined
def padded_depth(panel: Pointer, depth: int) -> int:
    packing: int = _packing(panel)
    return -(-depth // packing) * packing


@inlined
def packed_index(panel: Pointer, row: int, column: int, panel_width: int) -> int:
    """Where an element of a right-hand matrix is within its panel."""
    packing: int = _packing(panel)
    return (row // packing * panel_width + column) * packing + row % packing


@inlined
def most_panels(tiles: int, rows: int) -> int:
    count: int = pointer(tiles, INT64)[rows * _TABLE_WIDTH]
    return count


@inlined
def multiply(
    tiles: int, rows: int, panels: int,
    out: Pointer, out_stride: int, initial: Pointer, initial_stride: int,
    left: Pointer, left_stride: int, right: Pointer, panel_stride: int, depth: int, upcoming: Pointer,
) -> None:  # fmt: skip
    """out = initial + left[rows, depth] @ right[depth, panels], while prefetching as much again from `upcoming`.

    Strides are in elements.
    """
    arguments = (
        address_of(out), _in_bytes(out, out_stride),
        address_of(initial), _in_bytes(initial, initial_stride),
        address_of(left), _in_bytes(left, left_stride),
        address_of(right), _in_bytes(right, panel_stride),
        depth, address_of(upcoming) - address_of(right),
    )  # fmt: skip
    _call_tile(pointer(tiles, INT64)[rows * _TABLE_WIDTH + panels], arguments)


@inlined
def _in_bytes(matrix: Pointer, elements: int) -> int:
    size: int = address_of(matrix + elements) - address_of(matrix)
    return size


@instruction(types.void)
def _call_tile(builder: Any, address: Any, arguments: Any) -> None:
    values = [builder.extract_value(arguments, index) for index in range(len(SIGNATURE.args))]
    builder.call(builder.inttoptr(address, SIGNATURE.as_pointer()), values)
