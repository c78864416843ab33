"""Exact nearest neighbours on a CPU by filter and refine: a GEMM rules pairs out, and the rest are computed as written.

With u the unit roundoff, D the width and n the length of the GEMM's longest sum, the template's own result lies within

    (2 n + 4) u (|x - c|² + |y - c|²) + (n + D + 6) u |x - y|²    of the GEMM's distance,
    (n + D) u |x| |y|                                             of its dot product.

Interval arithmetic carries that through the rest of the formula. A column is listed unless, in each of a vector of
rows, its lower bound is above the k-th least value so far. So the GEMM decides only how much is skipped.
"""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from kernfold._core.codegen.simd import STEP, SimdWriter
from kernfold._core.codegen.vectors import Components, long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.passes.enclosures import FALSE, Enclosure, box
from kernfold._pairwise.problems.folds import parts
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.panels import Sides, bounds
from kernfold._pairwise.template.emitter import Bindings
from kernfold._pairwise.template.layout import Layout
from kernfold._pairwise.template.panels import GROUP, Panels
from kernfold._pairwise.template.tile_loop import Rows

# Each vector of rows has a list of columns that wait to be computed. Its last entry is their number.
_LIST = 2 * GROUP + 1


def underflow(vectors: Node) -> float:
    """A bound on what a product of these vectors loses to underflow. XLA's threads flush subnormal numbers to 0."""
    return 8 * vectors.dim * float(np.finfo(vectors.dtype).tiny)


def _roundings(count: int, vectors: Node) -> float:
    """The relative error of so many roundings. The margins cover higher orders, and the rounding of the bounds."""
    epsilon = float(np.finfo(vectors.dtype).eps)
    return (count + 8) * epsilon / 2 * math.exp(2 * vectors.dim * epsilon) * 1.01


class PanelSearch(Panels):
    run, close = 192, 1e-3

    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        (self.selection,) = layout.problem.folds
        self._lows = writer.workspace(self.terms[0].dtype, self.tile * self.lanes)
        self._lists = writer.workspace("int32", self.vectors * _LIST)
        self._exact = {leaf: writer.workspace(leaf.dtype, GROUP * self.lanes) for leaf in self.leaves}

    def _begin(self, rows: Rows) -> None:
        super()._begin(rows)
        for at in range(_LIST):
            self.writer.store_scalar(self._lists, rows.number * _LIST + at, int32(0))

    def _fold_tile(self, start: Node, count: Node, is_last: Node) -> None:
        writer = self.writer
        self._pack_tile(start, count)
        with writer.count(self.panels) as panel:
            self._multiply(panel, count)
            with writer.count(self.block.vectors) as r:
                rows = self._rows(panel * self.block.vectors + r)
                ceiling = writer.let(self._bound(rows, r, start, count))
                self._filter(rows, start, where(self._settle(rows, count, ceiling), 0, count), is_last, ceiling)

    def _longest_sum(self, width: int) -> int:
        run = self._run_length(width)
        return max(run + ceil_div(width, run), ceil_div(width, STEP) + STEP)

    def _dot_error(self, sides: Sides) -> Node:
        """A bound on the error of the GEMM's dot product, as a share of |x| |y|."""
        vectors = sides[0].vectors
        return graph.const(_roundings(self._longest_sum(vectors.dim), vectors), vectors.dtype)

    def _interval(self, sides: Sides, value: Node, row_square: Node, column_square: Node) -> Enclosure:
        vectors, floor = sides[0].vectors, underflow(sides[0].vectors)
        longest = self._longest_sum(vectors.dim)
        if sides[0].difference:
            error = apply(
                "fma", row_square + column_square, self._dot_error(sides) + _roundings(longest, vectors), floor
            )
            share = _roundings(longest + vectors.dim + 8, vectors)
            return box(apply("fma", value, 1 - share, -error), apply("fma", value, 1 + share, error))
        row_norm, column_norm = (apply("sqrt", square + floor) for square in (row_square, column_square))
        error = apply("fma", row_norm * (self._dot_error(sides) + _roundings(vectors.dim, vectors)), column_norm, floor)
        return box(value - error, value + error)

    def _bound(self, rows: Rows, r: Node, start: Node, count: Node) -> Node:
        """Store each pair's lower bound, and return an upper bound on the row's k-th least value."""
        writer, term = self.writer, self.terms[0]
        row, squares = self._row_values(rows), self._row_squares(rows)
        # Two take turns, since each minimum waits for the one before.
        ceilings = [writer.local(term.dtype) for _ in range(2)]
        for ceiling in ceilings:
            writer.write(ceiling, graph.const(float(np.finfo(term.dtype).max), term.dtype))
        with writer.loop(int32(0), count, int32(len(ceilings))) as first:
            for u, ceiling in enumerate(ceilings):
                at, intervals = first + u, {}
                for leaf in self.leaves:
                    sides = leaf.attr.sides
                    value, square = self._estimate(sides, r, at, squares[sides])
                    intervals[leaf] = self._interval(sides, value, squares[sides], square)
                bindings = self._bind(rows.i, start + apply("minimum", at, count - 1)) | row | self._column_values(at)
                found = graph.substitute(bounds(term, intervals), bindings)
                components = Components(writer, self.tiling.unroll, found)
                low, high, unknown = (components.at(each, 0) for each in found)
                writer.store(self._lows, long(at) * self.lanes, where(unknown, -math.inf, low))
                if self.selection.attr.slots == 1:
                    writer.write(ceiling, _least(where(unknown, math.inf, high), writer.read(ceiling)))
        with writer.count(GROUP) as extra, writer.when(count + extra < self.tile):
            writer.store(self._lows, long(count + extra) * self.lanes, graph.const(math.inf, term.dtype))
        return _least(*map(writer.read, ceilings))

    def _settle(self, rows: Rows, count: Node, ceiling: Node) -> Node:
        """If only the winner's index is wanted, and each row has one candidate among all columns, take it unrefined."""
        writer, (value, _) = self.writer, parts(self.selection)
        if self.selection.attr.slots > 1 or value in self.layout.problem.nodes or self.terms[1] is not graph.index("j"):
            return FALSE
        candidates, winner = writer.local("int32"), writer.local("int32")
        for local in (candidates, winner):
            writer.write(local, int32(0))
        with writer.count(where(count.eq(self.columns), count, 0)) as at:
            may_win = writer.vector(self._lows, long(at) * self.lanes) <= ceiling
            writer.write(candidates, writer.read(candidates) + graph.cast(may_win, "int32"))
            writer.write(winner, where(may_win, at, writer.read(winner)))
        is_alone = writer.read(candidates).eq(1) & (ceiling < float(np.finfo(ceiling.dtype).max))
        with writer.when(is_settled := ~writer.anywhere(~is_alone)):
            self._assign(self._totals(self.selection, rows.unit), [ceiling, writer.read(winner)])
        return is_settled

    def _filter(self, rows: Rows, start: Node, count: Node, is_last: Node, ceiling: Node) -> None:
        writer, head = self.writer, rows.number * _LIST
        limit = writer.local(ceiling.dtype)
        writer.write(limit, _least(self._worst(self.selection, rows), ceiling))

        def waiting() -> Node:
            return writer.scalar(self._lists, head + (_LIST - 1))

        with writer.loop(int32(0), count, int32(GROUP)) as first:
            lows = [writer.vector(self._lows, (long(first) + u) * self.lanes) for u in range(GROUP)]
            may_win = [low <= writer.read(limit) for low in lows]
            is_end = is_last & (count - first <= GROUP)
            with writer.when(functools.reduce(operator.or_, may_win) | is_end):
                length = self._append(self._lists, head, head + (_LIST - 1), start + first, may_win)
                with writer.count(where(is_end, length + (GROUP - 1), length) // GROUP):
                    taken = writer.let(apply("minimum", (length := waiting()), GROUP))
                    self._refine(rows, head, taken)
                    for u in range(GROUP):
                        writer.store_scalar(self._lists, head + u, writer.scalar(self._lists, head + (GROUP + u)))
                    writer.store_scalar(self._lists, head + (_LIST - 1), length - taken)
                    writer.write(limit, _least(self._worst(self.selection, rows), ceiling))

    def _refine(self, rows: Rows, head: Node, count: Node) -> None:
        """Fold the list's first `count` columns as they were written."""
        writer = self.writer
        columns = [writer.scalar(self._lists, head + apply("minimum", count - 1, u)) for u in range(GROUP)]
        for u, values in enumerate(self._as_written(rows, columns, [leaf.attr.written for leaf in self.leaves])):
            for leaf, value in zip(self.leaves, values, strict=True):
                writer.store(self._exact[leaf], long(u * self.lanes), value)

        def column(at: Node) -> tuple[Node, Bindings]:
            leaves = {leaf: writer.vector(buffer, at * self.lanes) for leaf, buffer in self._exact.items()}
            return writer.scalar(self._lists, head + at), leaves

        self._sweep(rows, count, column)


def _least(a: Node, b: Node) -> Node:
    """It is b if a is NaN."""
    return where(a < b, a, b)
