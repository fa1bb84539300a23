"""The inner loop of every matrix product on the CPU, written in LLVM's IR so that its sums stay in registers.

The loop computes one tile: out[rows, columns] = initial + left[rows, depth] @ right[depth, columns]. The right-hand
matrix is stored in panels, each a fixed number of columns wide. Each output is summed in one fixed order, whatever the
tile's shape, so a token's result does not depend on what shares its batch.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from genq_engine.kernels.cpu.simd import broadcast
from genq_engine.kernels.cpu.targets import Dot, Target

_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_CACHE_LINE = 64


class Arguments(NamedTuple):
    """What a tile's function takes. Addresses and strides are in bytes."""

    out: Any
    out_stride: Any  # From one row to the next.
    initial: Any
    initial_stride: Any
    left: Any
    left_stride: Any
    right: Any
    panel_stride: Any
    depth: Any
    prefetch_distance: Any  # How far ahead of `right` to prefetch.


SIGNATURE = ir.FunctionType(ir.VoidType(), [_I64] * len(Arguments._fields))


class Layout(NamedTuple):
    """How a right-hand matrix is stored: as [panels, depth / packing, panel_width, packing]."""

    target: Target
    dtype: torch.dtype
    panel_width: int

    @property
    def packing(self) -> int:
        """A 32-bit word of bfloat16 holds two neighbours in depth, which is what a dot product takes."""
        return 2 if self.dtype == torch.bfloat16 else 1

    @property
    def dot(self) -> Dot | None:
        return self.target.bfloat16_dot if self.dtype == torch.bfloat16 else None

    @property
    def left_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dot else torch.float32


class TileShape(NamedTuple):
    rows: int
    panels: int
    prefetches: bool


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks this type, and LLVM's dot products need it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


class TileWriter:
    """Writes the function for one shape of tile."""

    def __init__(self, function: ir.Function, layout: Layout, shape: TileShape) -> None:
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._arguments = Arguments(*function.args)
        self._layout = layout
        self._shape = shape
        lanes = layout.target.lanes
        self._floats = ir.VectorType(_F32, lanes)
        self._words = ir.VectorType(_I32, lanes)
        self._columns = range(0, shape.panels * layout.panel_width, lanes)  # The first column of each register.
        self._sums: dict[tuple[int, int], Any] = {}  # By row and column.

    def write(self) -> None:
        builder, arguments = self._builder, self._arguments
        for row, column in product(range(self._shape.rows), self._columns):
            initial = self._load(self._place(arguments.initial, arguments.initial_stride, row, column), self._floats)
            self._sums[row, column] = cgutils.alloca_once_value(builder, initial)

        packing = _I64(self._layout.packing)
        steps = builder.udiv(arguments.depth, packing)
        with cgutils.for_range(builder, steps) as loop:
            if self._shape.prefetches:
                self._prefetch(loop.index)
            self._add_step(loop.index, self._layout.packing)
        # An odd depth ends with half a word. The other half was never written, and may be NaN.
        with builder.if_then(cgutils.is_true(builder, builder.urem(arguments.depth, packing)), likely=False):
            self._add_step(steps, 1)

        for (row, column), total in self._sums.items():
            out = self._place(arguments.out, arguments.out_stride, row, column)
            builder.store(builder.load(total), builder.bitcast(out, self._floats.as_pointer()), align=4)
        builder.ret_void()

    def _add_step(self, step: Any, elements: int) -> None:
        """Add the products of the first `elements` elements of one step in depth."""
        if self._layout.dot:
            self._add_products(
                lambda row: self._left_pair(step, row, elements),
                lambda column: self._right_pairs(step, column, elements),
                self._dot,
            )
            return
        for element in reversed(range(elements)):  # In the order of `_dot`.
            self._add_widened(step, element)

    def _add_widened(self, step: Any, element: int) -> None:
        self._add_products(
            lambda row: self._splat(self._load(self._left(step, row, element), _F32)),
            lambda column: self._right_widened(step, column, element),
            self._multiply_add,
        )

    def _add_products(self, load_left: Any, load_right: Any, add_product: Any) -> None:
        """The side with fewer operands stays in registers, and the other side's are loaded one at a time."""
        rows, columns = range(self._shape.rows), self._columns
        if len(rows) < len(columns):
            lefts = [load_left(row) for row in rows]
            for column in columns:
                right = load_right(column)
                self._update({(row, column): (lefts[row], right) for row in rows}, add_product)
        else:
            rights = {column: load_right(column) for column in columns}
            for row in rows:
                left = load_left(row)
                self._update({(row, column): (left, rights[column]) for column in columns}, add_product)

    def _update(self, operands: dict[tuple[int, int], tuple[Any, Any]], add_product: Any) -> None:
        for place, (left, right) in operands.items():
            total = self._sums[place]
            self._builder.store(add_product(self._builder.load(total), left, right), total)
        # This emits no instruction. It stops LLVM from loading later operands early, which runs out of registers.
        self._builder.fence("seq_cst", "singlethread")

    def _multiply_add(self, total: Any, left: Any, right: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{self._floats.count}f32", self._floats, left, right, total)

    def _dot(self, total: Any, left: Any, right: Any) -> Any:
        dot = self._layout.dot
        if dot and dot is not Dot.PORTABLE:
            pairs = ir.VectorType(_Bfloat(), 2 * self._floats.count)
            operands = (self._builder.bitcast(words, pairs) for words in (left, right))
            return self._call(dot.value, self._floats, total, *operands)
        for element in (1, 0):  # This is the order of x86's instruction.
            total = self._multiply_add(total, self._half(left, element), self._half(right, element))
        return total

    def _left_pair(self, step: Any, row: int, elements: int) -> Any:
        word = self._load(self._left(step, row, 0), _I32 if elements == 2 else _I16)
        return self._splat(self._builder.zext(word, _I32))

    def _right_pairs(self, step: Any, column: int, elements: int) -> Any:
        words = self._load(self._right(step, column), self._words)
        return words if elements == 2 else self._builder.and_(words, self._every_word(0xFFFF))

    def _right_widened(self, step: Any, column: int, element: int) -> Any:
        address = self._right(step, column)
        if self._layout.dtype == torch.bfloat16:
            return self._half(self._load(address, self._words), element)
        if self._layout.dtype == torch.float16:
            halves = self._load(address, ir.VectorType(ir.HalfType(), self._floats.count))
            return self._builder.fpext(halves, self._floats)
        return self._load(address, self._floats)

    def _half(self, words: Any, element: int) -> Any:
        """The first or the second bfloat16 of each word, as float32."""
        if element == 0:
            bits = self._builder.shl(words, self._every_word(16))
        else:
            bits = self._builder.and_(words, self._every_word(-0x10000))
        return self._builder.bitcast(bits, self._floats)

    def _prefetch(self, step: Any) -> None:
        columns_in_line = _CACHE_LINE // (self._layout.packing * self._layout.dtype.itemsize)
        for column in range(0, self._columns.stop, min(columns_in_line, self._layout.panel_width)):
            line = self._builder.gep(self._right(step, column), [self._arguments.prefetch_distance])
            # For reading, into level 2, as data. Any address is allowed.
            self._call("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    def _left(self, step: Any, row: int, element: int) -> Any:
        size = self._layout.left_dtype.itemsize
        start = self._address(self._arguments.left, self._arguments.left_stride, row, element * size)
        return self._builder.gep(start, [self._builder.mul(step, _I64(self._layout.packing * size))])

    def _right(self, step: Any, column: int) -> Any:
        size = self._layout.packing * self._layout.dtype.itemsize
        panel, column = divmod(column, self._layout.panel_width)
        start = self._address(self._arguments.right, self._arguments.panel_stride, panel, column * size)
        return self._builder.gep(start, [self._builder.mul(step, _I64(self._layout.panel_width * size))])

    def _place(self, matrix: Any, stride: Any, row: int, column: int) -> Any:
        """The address of an element of a float32 matrix."""
        return self._address(matrix, stride, row, column * torch.float32.itemsize)

    def _address(self, start: Any, stride: Any, strides: int, offset: int) -> Any:
        distance = self._builder.add(self._builder.mul(stride, _I64(strides)), _I64(offset))
        return self._builder.gep(self._builder.inttoptr(start, _I8.as_pointer()), [distance])

    def _load(self, address: Any, kind: Any) -> Any:
        return self._builder.load(self._builder.bitcast(address, kind.as_pointer()), align=2)

    def _splat(self, value: Any) -> Any:
        return broadcast(self._builder, value, self._floats.count)

    def _every_word(self, value: int) -> Any:
        return ir.Constant(self._words, [value] * self._words.count)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, signature, name), arguments)
