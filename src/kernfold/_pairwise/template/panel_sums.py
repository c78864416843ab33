"""Sums and logsumexps of wide vectors on a CPU. A second GEMM makes the weighted sums, which gradients need:

    Σ_j w[i, j] y[j],    and    Σ_j w[i, j] (x[i] - y[j]) = (x[i] - c) Σ_j w[i, j] - Σ_j w[i, j] (y[j] - c)

In an online softmax, w = exp(logit - shift), with the shift that the row has after the tile.

A pair is doubtful if its distance has lost more than three bits to cancellation, or if a norm is not finite. Its
products are then computed as written, and so is its column's part of the weighted sums.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from kernfold._core.codegen import gemm
from kernfold._core.codegen.simd import SimdWriter, Transposing
from kernfold._core.codegen.vectors import Component, Place, Stored, long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, Node, apply, where
from kernfold._pairwise.passes.arithmetic import fast_exp
from kernfold._pairwise.passes.enclosures import FALSE, TRUE
from kernfold._pairwise.problems.folds import Softmax
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.panels import Sides, written_product
from kernfold._pairwise.template.emitter import Bindings
from kernfold._pairwise.template.layout import Layout
from kernfold._pairwise.template.panels import GROUP, Panels
from kernfold._pairwise.template.tile_loop import Rows


class _WeightedSum(NamedTuple):
    fold: Node
    part: int
    weights: Buffer  # of one panel and one tile
    kept: Buffer | None  # whether each pair counts, unless all do

    @property
    def term(self) -> Node:
        return self.fold.args[self.part]

    @property
    def zero(self) -> Node:
        return graph.const(0, self.term.dtype)

    @property
    def is_softmax(self) -> bool:
        return isinstance(self.fold.attr, Softmax)


class PanelSums(Panels):
    run, close = 64, 0.25

    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        self._sums = [
            _WeightedSum(
                fold,
                at,
                self._tile_memory(term.dtype),
                None if term.args[1].equals(True) else self._tile_memory("int32"),
            )
            for fold in self.folds
            for at, term in enumerate(fold.args)
            if term.op == "weighted"
        ]
        # The doubtful columns of a vector of rows, and after them their number.
        self._doubtful = writer.workspace("int32", self.tile + 1)

    def _fold_tile(self, start: Node, count: Node, is_last: Node) -> None:
        writer = self.writer
        self._pack_tile(start, count)
        with writer.count(self.panels) as panel:
            self._multiply(panel, count)
            with writer.count(self.block.vectors) as r:
                self._fold_rows(self._rows(panel * self.block.vectors + r), r, start, count)
            for each in self._sums:
                with writer.when(~(is_tight := self._tight(each.term.attr.sides[0]))):
                    self._add_products(each, panel, count, subtracts=False)
                if len(each.term.attr.sides) > 1:
                    with writer.when(is_tight):
                        self._add_products(each, panel, count, subtracts=True)

    def _fold_rows(self, rows: Rows, r: Node, start: Node, count: Node) -> None:
        writer, doubts = self.writer, self._doubts(rows, r, count)
        with writer.loop(int32(0), doubts, int32(GROUP)) as first:
            self._mend(rows, r, start, self._group(first, doubts))

        def column(at: Node) -> tuple[Node, Bindings]:
            leaves = {leaf: writer.vector(self.dots[leaf.attr.sides], self._in_tile(r, at)) for leaf in self.leaves}
            return start + at, leaves | self._column_values(at)

        def place(buffer: Buffer, at: Node) -> Place:
            return Stored(buffer, 1, self._in_tile(r, at), long(self.lanes))

        outputs = []
        for each in self._sums:
            weight, keep, *_ = each.term.args
            outputs += [(each.fold.args[0] if each.is_softmax else where(keep, weight, 0), each.weights)]
            outputs += [(graph.cast(keep, "int32"), each.kept)] if each.kept else []
        shifts = {each: self._shift(each, rows) for each in self._sums if each.is_softmax}
        self._sweep(rows, count, column, [(node, functools.partial(place, buffer)) for node, buffer in outputs])
        for each in self._sums:
            if each.is_softmax:
                self._exponentiate(each, rows, r, count, shifts[each])
            with writer.loop(count, _depth(count), int32(1)) as at:
                writer.store(each.weights, self._in_tile(r, at), each.zero)
            with writer.loop(int32(0), doubts, int32(GROUP)) as first:
                self._add_as_written(each, rows, r, start, self._group(first, doubts))

    def _doubts(self, rows: Rows, r: Node, count: Node) -> Node:
        """Turn the dot products into the leaves' values, or NaN if they are doubtful. Count the columns listed."""
        writer, squares = self.writer, self._row_squares(rows)
        writer.store_scalar(self._doubtful, self.tile, int32(0))
        with writer.loop(int32(0), where(self._may_doubt(rows, count), count, 0), int32(GROUP)) as first:
            listed = [~self._is_sure(r, first + u, squares) & (first + u < count) for u in range(GROUP)]
            with writer.when(functools.reduce(operator.or_, listed)):
                self._append(self._doubtful, int32(0), int32(self.tile), first, listed)
        return writer.scalar(self._doubtful, self.tile)

    def _may_doubt(self, rows: Rows, count: Node) -> Node:
        """Without distances, only a norm that is not finite makes a pair doubtful."""
        if any(pack.difference for pack in self.packs):
            return TRUE
        writer, is_wild = self.writer, self.writer.local("bool")
        writer.write(is_wild, FALSE)
        with writer.loop(int32(0), count, int32(self.lanes)) as first:
            for pack, squares in self.squares.items():
                square = writer.vector(squares, rows.number * self.lanes if pack.vectors.axes == I else first)
                writer.write(is_wild, writer.read(is_wild) | square.ne(square))
        return writer.anywhere(writer.read(is_wild))

    def _is_sure(self, r: Node, at: Node, squares: dict[Sides, Node]) -> Node:
        writer, sure = self.writer, []
        for sides, dots in self.dots.items():
            value, square = self._estimate(sides, r, at, squares[sides])
            smaller = where(squares[sides] < square, squares[sides], square)
            sure.append(value >= self.close * smaller if sides[0].difference else squares[sides] + square >= 0)
            writer.store(dots, self._in_tile(r, at), where(sure[-1], value, math.nan))
        columns = (each.term.attr.sides[0] for each in self._sums if len(each.term.attr.sides) == 1)
        return functools.reduce(operator.and_, sure + [writer.scalar(self.squares[y], at) >= 0 for y in columns])

    def _group(self, first: Node, doubts: Node) -> list[Node]:
        """The last doubtful column fills the last group."""
        return [self.writer.scalar(self._doubtful, apply("minimum", first + u, doubts - 1)) for u in range(GROUP)]

    def _mend(self, rows: Rows, r: Node, start: Node, group: list[Node]) -> None:
        """A lane that was sure keeps its value, or a pair's bits would depend on the rows beside it."""
        writer, needed = self.writer, list(dict.fromkeys(leaf.attr.sides for leaf in self.leaves))
        exact = self._as_written(rows, [start + at for at in group], [written_product(each) for each in needed])
        for (at, sides), value in zip(itertools.product(group, needed), itertools.chain(*exact), strict=True):
            estimate = writer.vector(self.dots[sides], offset := self._in_tile(r, at))
            writer.store(self.dots[sides], offset, where(estimate.eq(estimate), estimate, value))

    def _total(self, each: _WeightedSum, rows: Rows) -> Stored:
        return self._totals(each.fold, rows.unit)[each.part]

    def _add(self, total: Stored, at: Component, value: Node) -> None:
        total.write(self.writer, at, self.writer.vector(total.buffer, total.start + long(at) * total.stride) + value)

    def _shift(self, each: _WeightedSum, rows: Rows) -> Node:
        return self._unrolled(self._totals(each.fold, rows.unit)[0].read(self.writer))[0]

    def _exponentiate(self, each: _WeightedSum, rows: Rows, r: Node, count: Node, earlier: Node) -> None:
        """Turn a softmax's logits into weights, and rescale its sum if the tile has raised the shift."""
        writer, shift, total = self.writer, self._shift(each, rows), self._total(each, rows)
        with writer.when(shift.ne(earlier)):
            self._assign([total], [total.read(writer) * fast_exp(earlier - shift)])
        with writer.count(count) as at:
            offset = self._in_tile(r, at)
            writer.store(each.weights, offset, fast_exp(writer.vector(each.weights, offset) - shift))

    def _add_as_written(self, each: _WeightedSum, rows: Rows, r: Node, start: Node, group: list[Node]) -> None:
        """Add a group of columns, and clear their weights. So neither the GEMM nor a repeated column adds one twice."""
        writer, row, terms = self.writer, self._row_values(rows), []
        for at in group:
            offset, bindings = self._in_tile(r, at), self._bind(rows.i, start + at) | row | self._column_values(at)
            is_kept = writer.vector(each.kept, offset) > 0 if each.kept else each.term.args[1]
            (vector,) = graph.substitute([each.term.attr.written], bindings)
            terms.append((is_kept, writer.vector(each.weights, offset), vector))
            writer.store(each.weights, offset, each.zero)
        components = Transposing(writer, self.tiling.unroll, [vector for *_, vector in terms])

        def add(at: Component, _: int) -> None:
            added = each.zero
            for is_kept, weight, vector in terms:
                added = where(is_kept, apply("fma", weight, components.at(vector, at), added), added)
            self._add(self._total(each, rows), at, added)

        components.each(each.term.dim, add)

    def _add_products(self, each: _WeightedSum, panel: Node, count: Node, subtracts: bool) -> None:
        """With `subtracts`, for tight clouds, the micro-kernel forms each difference itself."""
        writer, width, block = self.writer, each.term.dim, self.narrow_block if subtracts else self.block
        *row, column = each.term.attr.sides
        vectors = [self._rows(panel * block.vectors + r) for r in range(block.vectors)]

        def weight(k: Node, step: int, r: int) -> Node:
            return writer.vector(each.weights, self._in_tile(r, k) + step * self.lanes)

        def summed(block: gemm.Block, b: gemm.Factor, add: gemm.Step = gemm.multiply_add) -> list[list[Node]]:
            return gemm.product(writer, block, each.term.dtype, _depth(count), weight, b, add)

        expands = bool(row) and not subtracts
        masses = summed(block._replace(columns=1), lambda *_: graph.const(1, each.term.dtype)) if expands else []
        with writer.loop(int32(0), int32(width), int32(block.columns)) as first:

            def of_row(r: int, u: int) -> Node:
                offset = self._in_panel(row[0], vectors[r].number * self.lanes, 0, long(first) + u)
                return writer.vector(self.values[row[0]], offset)

            def of_column(k: Node, step: int, u: int) -> Node:
                offset = self._in_panel(column, k, step, long(first))
                return writer.scalar(self.values[column], offset + u * self.lanes)

            if subtracts:
                own = [[of_row(r, u) for u in range(block.columns)] for r in range(block.vectors)]
                sums = summed(block, of_column, lambda w, y, total, r, u: apply("fma", w, own[r][u] - y, total))
            else:
                sums = summed(block, of_column)
            for u in range(block.columns):
                with writer.when(first + u < width):
                    for r, rows in enumerate(vectors):
                        added = apply("fma", of_row(r, u), masses[r][0], -sums[r][u]) if expands else sums[r][u]
                        self._add(self._total(each, rows), first + u, added)


def _depth(count: Node) -> Node:
    return (count + (gemm.UNROLL - 1)) // gemm.UNROLL * gemm.UNROLL
