"""Sums and logsumexps of wide vectors on a CPU. A second GEMM makes the weighted sums, which gradients need:

    Σ_j w[i, j] y[j],    and    Σ_j w[i, j] (x[i] - y[j]) = (x[i] - c) Σ_j w[i, j] - Σ_j w[i, j] (y[j] - c)

In an online softmax, w = exp(logit - shift), with the shift that the row has after the tile.

A pair is doubtful if its distance has lost more than three bits to cancellation, or if a norm is not finite. Its
products are then computed as written, with its components in the lanes, and so is its part of the weighted sums.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from kernfold._core.codegen import gemm
from kernfold._core.codegen.simd import AlongVectors, SimdWriter, Transposing
from kernfold._core.codegen.vectors import Component, Place, Stored, array, long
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

# A doubtful product has this many partial sums, so that its bits do not depend on the lanes.
_CHAINS = 16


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
        # The doubtful pairs of a vector of rows, as column · lanes + lane, and after them their number.
        self._doubtful = writer.workspace("int32", self.tile * self.lanes + 1)
        # What those add to a weighted sum, as [lane][component].
        self._added = {each: writer.workspace(each.term.dtype, self.lanes * each.term.dim) for each in self._sums}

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
        with self._each_doubtful(rows, r, start, doubts) as (offset, bindings):
            for sides in dict.fromkeys(leaf.attr.sides for leaf in self.leaves):
                (product,) = graph.substitute([written_product(sides)], bindings)
                writer.store_scalar(self.dots[sides], offset, self._along_components(product))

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
            with writer.when(doubts > 0):
                self._add_as_written(each, rows, r, start, doubts)

    def _doubts(self, rows: Rows, r: Node, count: Node) -> Node:
        """Turn the dot products into the leaves' values, list the doubtful pairs, and count them."""
        writer, squares, end = self.writer, self._row_squares(rows), self.tile * self.lanes
        writer.store_scalar(self._doubtful, end, int32(0))
        with writer.loop(int32(0), where(self._may_doubt(rows, count), count, 0), int32(GROUP)) as first:
            listed = [~self._is_sure(r, first + u, squares) & (first + u < count) for u in range(GROUP)]
            with writer.when(functools.reduce(operator.or_, listed)), writer.each_true(listed) as at:
                length = writer.scalar(self._doubtful, end)
                writer.store_scalar(self._doubtful, length, first * self.lanes + at)
                writer.store_scalar(self._doubtful, end, length + 1)
        return writer.scalar(self._doubtful, end)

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
            writer.store(dots, self._in_tile(r, at), value)
        columns = (each.term.attr.sides[0] for each in self._sums if len(each.term.attr.sides) == 1)
        return functools.reduce(operator.and_, sure + [writer.scalar(self.squares[y], at) >= 0 for y in columns])

    @contextlib.contextmanager
    def _each_doubtful(self, rows: Rows, r: Node, start: Node, doubts: Node) -> Iterator[tuple[Node, Bindings]]:
        """Loop over the listed pairs. Give each one's offset in the tile, and its values as scalars."""
        writer = self.writer
        with writer.count(doubts) as number:
            pair = writer.scalar(self._doubtful, number)
            at, lane = pair // self.lanes, pair % self.lanes
            row = rows.number * self.lanes + lane
            i = self._row_at(self._first_panel * (self.block.vectors * self.lanes) + row)
            own = {
                node: graph.cast(writer.scalar(kept, row), node.dtype) for node, kept in self._row_reductions.items()
            }
            yield self._in_tile(r, at) + long(lane), self._bind(i, start + at) | own | self._column_values(at)

    def _along_components(self, product: Node) -> Node:
        writer, components, dim = self.writer, AlongVectors(self.writer, []), product.args[0].dim
        chains = [writer.local(product.dtype) for _ in range(_CHAINS // self.lanes)]
        for chain in chains:
            writer.write(chain, graph.const(0, product.dtype))
        with components.each(whole := dim - dim % _CHAINS) as (at, _, _):
            first, *others = map(writer.read, chains)
            first = apply("fma", *(components.at(arg, at) for arg in product.args), first)
            for chain, value in zip(chains, [*others, first], strict=True):
                writer.write(chain, value)
        sums = [*map(writer.read, chains)]
        while half := len(sums) // 2:
            sums = [a + b for a, b in zip(sums[:half], sums[half:], strict=True)]
        total = writer.sum_of_lanes(sums[0])
        for last in range(whole, dim):
            total = apply("fma", *(components.at(arg, last) for arg in product.args), total)
        return total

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

    def _add_as_written(self, each: _WeightedSum, rows: Rows, r: Node, start: Node, doubts: Node) -> None:
        """Add the doubtful pairs, and clear their weights, so that the GEMM does not add them again."""
        writer, added, dim = self.writer, self._added[each], each.term.dim
        with writer.count(dim) as at:
            writer.store(added, long(at) * self.lanes, each.zero)
        with self._each_doubtful(rows, r, start, doubts) as (offset, bindings):
            weight, components = writer.scalar(each.weights, offset), AlongVectors(writer, [])
            writer.store_scalar(each.weights, offset, each.zero)
            (vector,) = graph.substitute([each.term.attr.written], bindings)
            is_kept = writer.scalar(each.kept, offset) > 0 if each.kept else TRUE
            with writer.when(is_kept), components.each(dim) as (at, first, place):
                old = writer.vector(added, own := offset % self.lanes * dim + first)
                new = apply("fma", weight, components.at(vector, at), old)
                writer.store(added, own, where(at >= graph.cast(place, "int32"), new, old) if dim % self.lanes else new)
        by_lane = array(added, dim, long(writer.lane) * dim, long(1), writer.mark())
        transposed = Transposing(writer, self.tiling.unroll, [])
        transposed.each(dim, lambda at, _: self._add(self._total(each, rows), at, transposed.at(by_lane, at)))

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
