"""The kernel of a quantized product. A block has a tile of rows, some columns and a part of the inner axis.

It goes along the inner axis in chunks, and within each chunk across its columns, one vector at a time. So the codes are
read in the order in which they are stored. All sizes come at run time.
"""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

from kernfold._core.codegen import gemm, llvm
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.simd import STEP
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, Signature, int32, load
from kernfold._core.ir.graph import Node, apply, cast, const, where
from kernfold._core.runtime.cpu import Processor
from kernfold._matmul.backends import schedule
from kernfold._matmul.backends.llvm import decoding
from kernfold._matmul.backends.llvm.decoding import Decoding, Weights
from kernfold._matmul.backends.llvm.writer import ProductWriter

NAME = "multiply"
_X, _TABLE, _OUT = Buffer("x", "float32"), Buffer("table", "int32"), Buffer("out", "float32")
_SIZES = "m", "inner", "width", "tiles", "tile_rows", "tile_columns", "span"
# The codes are prefetched a chunk ahead, and at least so many rows.
_AHEAD = 16
# Beyond this factor from 1, x times an element could leave the range where x times a weight does not.
_EXTREME, _SHIFT = 2.0**80, 2.0**40


class Method(enum.Enum):
    SCALED_SUMS = enum.auto()  # A chunk is one run of rows, whose scale goes on the sums.
    SCALED_WEIGHTS = enum.auto()  # Here too, no weight leaves the registers.
    PANEL = enum.auto()  # A chunk is decoded into a panel, which all the tile's rows share.
    TRANSPOSED_PANEL = enum.auto()


class Layout(NamedTuple):
    """All that is constant in a kernel."""

    processor: Processor
    decoding: Decoding
    method: Method
    lanes: int
    rows: int  # whose sums are in registers together
    depth: int  # of a chunk
    is_grouped: bool


@functools.lru_cache(maxsize=256)
def source(layout: Layout) -> str:
    """Its arguments are x, the arrays of the weights, any table of tiles, the sums, and then all the sizes."""
    inputs = _X, *layout.decoding.buffers, *[_TABLE] * layout.is_grouped
    signature = Signature(inputs, (_OUT,), (*_SIZES, *decoding.SIZES))

    def write(writer: Any) -> None:
        _Block(writer, layout).write()

    writer = functools.partial(ProductWriter, processor=layout.processor)
    return llvm.source(layout.lanes, signature, {NAME: write}, False, writer)


class _Block:
    def __init__(self, writer: ProductWriter, layout: Layout) -> None:
        self._writer, self._layout, self._lanes = writer, layout, layout.lanes
        self._m, self._inner, self._width, tiles, rows, columns, span = (
            cast(writer.size(name), "int32") for name in _SIZES
        )
        tile, others, across = writer.block % tiles, writer.block // tiles, (self._width + columns - 1) // columns
        self._split, self._left = others // across, others % across * columns
        self._right = self._left + least(self._width - self._left, columns)
        self._start = self._split * span
        self._stop = self._start + least(self._inner - self._start, span)
        self._top, matrix, self._initial = tile * rows, int32(0), const(0, "float32")
        self._count = least(self._m - self._top, rows)
        if layout.is_grouped:
            matrix, self._top, end, lost = (
                load(_TABLE, long(tiles) * field + long(tile))
                for field in (schedule.GROUP, schedule.TOP, schedule.END, schedule.LOST)
            )
            self._count, self._initial = end - self._top, where(lost.ne(0), float("nan"), self._initial)
            self._stop = where((matrix < 0) | (self._count <= 0), self._start, self._stop)
        self._weights = Weights(writer, layout.decoding, matrix)
        # The rows are padded to whole register blocks, and each vector of columns has all of them together.
        self._height = (self._count + layout.rows - 1) // layout.rows * layout.rows
        most, lanes = long(rows) + layout.rows, layout.lanes
        # A transposed panel is filled in squares, of which the last moves back, and so may start before the panel.
        sizes = most * long(columns), most * layout.depth, layout.rows, (layout.depth + lanes) * lanes, lanes * lanes
        parts = writer.workspaces(*(("float32", size) for size in sizes))
        self._totals, self._x, self._inverses, self._panel, self._square = parts

    def write(self) -> None:
        writer, depth = self._writer, self._layout.depth
        columns = functools.partial(writer.loop, self._left, self._right, writer.lanes)
        with writer.when(self._count > 0):
            with columns() as column, writer.count(self._height) as row:
                writer.store(self._totals, self._place(column, row), self._initial)
            with writer.loop(self._start, self._stop, int32(depth)) as first:
                length = least(self._stop - first, depth)
                with writer.count(self._height) as row:
                    self._pack(row, first, length)
                with columns() as column:
                    self._multiply(first, length, column)
            with writer.count(self._count) as row, columns() as column:
                start = (long(self._split) * long(self._m) + long(self._top + row)) * long(self._width)
                total = writer.vector(self._totals, self._place(column, row))
                writer.store(_OUT, start + long(self._moved(column)), total)

    def _pack(self, row: Node, first: Node, length: Node) -> None:
        """Copy a chunk of one row of x. The rows that pad the tile repeat its last."""
        writer, depth = self._writer, self._layout.depth
        start = long(self._top + least(row, self._count - 1)) * long(self._inner) + long(first)
        if self._layout.method is not Method.SCALED_SUMS:
            return writer.copy(writer.moved(self._x, row * depth), writer.moved(_X, start), length * 4)
        values = [load(_X, start + at) for at in range(depth)]
        size = functools.reduce(functools.partial(apply, "fast_maximum"), (apply("abs", each) for each in values))
        factor = where(size > _EXTREME, 1 / _SHIFT, where(size < 1 / _EXTREME, _SHIFT, const(1, "float32")))
        writer.store_scalar(self._inverses, row, 1 / factor)
        for at, value in enumerate(values):
            writer.store_scalar(self._x, long(row) * depth + at, value * factor)

    def _place(self, column: Node, row: Node) -> Node:
        return long(column - self._left) * long(self._height) + long(row) * self._lanes

    def _moved(self, column: Node) -> Node:
        """The last vector moves back to stay in bounds. What it repeats has the same bits."""
        return least(column, self._width - self._lanes)

    def _in_panel(self, k: Node, step: int) -> Node:
        return long(k) * self._lanes + (self._lanes + step) * self._lanes

    def _multiply(self, first: Node, length: Node, column: Node) -> None:
        """Add a chunk's product to the totals of one vector of columns."""
        writer, weights, moved = self._writer, self._weights, self._moved(column)
        _, decoding, method, lanes, rows, depth, _ = self._layout

        def decoded(k: Node, step: int, _: int = 0) -> Node:
            if not step:
                weights.prefetch(first + k + max(depth, _AHEAD), moved)
            if method is Method.SCALED_SUMS:
                return weights.factors(first + k, step, moved)[0]
            return weights.at(first + k, step, moved)

        def from_panel(k: Node, step: int, _: int) -> Node:
            return writer.vector(self._panel, self._in_panel(k, step))

        if method is Method.TRANSPOSED_PANEL:
            self._fill_transposed(first, length, moved)
        elif method is Method.PANEL:
            with writer.loop(int32(0), length, int32(decoding.run)) as k:
                for step in range(decoding.run):
                    writer.store(self._panel, self._in_panel(k, step), decoded(k, step))
        has_panel = method in (Method.PANEL, Method.TRANSPOSED_PANEL)
        # The length is no constant even where it could be, or LLVM would decode all of a run before it multiplies.
        weight, block = from_panel if has_panel else decoded, gemm.Block(1, rows, 1 if has_panel else decoding.run)
        with writer.loop(int32(0), self._height if has_panel else int32(rows), int32(rows)) as row:

            def entry(k: Node, step: int, u: int) -> Node:
                return writer.scalar(self._x, long(row) * depth + long(k) + (u * depth + step))

            for u, total in enumerate(gemm.product(writer, block, "float32", length, weight, entry)[0]):
                place = self._place(column, row) + u * lanes
                if method is Method.SCALED_SUMS:
                    _, exact, last = weights.factors(first, 0, moved)
                    total = total * exact * last * writer.scalar(self._inverses, u)
                writer.store(self._totals, place, writer.vector(self._totals, place) + total)

    def _fill_transposed(self, first: Node, depth: Node, top: Node) -> None:
        """The panel of the weights' rows from `top` on, and of their columns from `first` on."""
        writer, lanes, run = self._writer, self._lanes, self._layout.decoding.run
        length, stride = (cast(writer.size(name), "int32") for name in ("length", "stride"))
        with writer.loop(first, first + depth, writer.lanes) as column:
            moved = least(column, stride - lanes)
            with writer.loop(int32(0), writer.lanes, int32(run)) as k:
                row = least(top + k, length - run)
                self._weights.prefetch(row, column + self._layout.depth)
                for step in range(run):
                    writer.store(self._square, long(k) * lanes + step * lanes, self._weights.at(row, step, moved))
            with writer.loop(int32(0), writer.lanes, int32(STEP)) as n:
                for u, values in enumerate(writer.transposed(self._square, long(writer.lane) * lanes, long(n))):
                    writer.store(self._panel, self._in_panel(moved - first + n, u), values)
