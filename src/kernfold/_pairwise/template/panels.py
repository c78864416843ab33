"""Distances and dot products on a CPU as a blocked GEMM, with one multiply-add for each component of a pair.

    |x - y|² = |x - c|² + |y - c|² - 2 (x - c) · (y - c),    around a centre c of the data

A block packs its rows once, and each tile of columns as it comes to it, so no array is copied whole. Both sides are
packed alike, with a point in each lane, and every sum has a fixed order. So a pair has the same bits whichever of its
points is the row. A column for which that is not accurate enough is listed, and computed again as it was written.

Tight clusters would list most columns. If a sample shows that, the same panels are packed with c = 0, and the
micro-kernel sums (x - y)² itself. The sample too does not depend on which axis is i.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen import gemm
from kernfold._core.codegen.simd import STEP, SimdWriter, Transposing
from kernfold._core.codegen.vectors import Component, Components, array, long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.passes.enclosures import FALSE
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.panels import Sides
from kernfold._pairwise.problems.wide import Pack
from kernfold._pairwise.template.emitter import Bindings
from kernfold._pairwise.template.layout import Layout
from kernfold._pairwise.template.tile_loop import Rows, TileLoop

# The listed columns that are computed together. No register block is wider.
GROUP = 8
# The sample has so many points of the first cloud, each with a group of the second. So many close pairs are tight.
_SAMPLED, _TIGHT = 16, 4


def padded(width: int, step: int = GROUP) -> int:
    return ceil_div(width, step) * step


class Centre(NamedTuple):
    point: Buffer
    is_tight: Node


class Panels(TileLoop):
    # Components are summed in runs of about so many, which keeps a panel's part in the L1 cache and errors small.
    run: int
    # A pair is close if its distance is below this share of the smaller squared norm.
    close: float

    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        self.block = gemm.Block(self.tiling.rows, self.tiling.columns)
        # Differences need registers too.
        self.narrow_block = self.block._replace(columns=self.block.columns // (2 if self.block.vectors > 2 else 1))
        sides = [node.attr.sides for node in layout.problem.packed]
        self.packs = packs = list(dict.fromkeys(pack for each in sides for pack in each))
        self.values = {pack: self._panels(pack.vectors) for pack in packs}
        # Each point's squared norm, or 0 if the clouds are tight. If it is huge or NaN, it is NaN and the values are 0.
        self.squares = {pack: self._by_point(pack.vectors, pack.vectors.dtype, 1) for pack in packs}
        self.centres = {each: self._centre(each) for each in dict.fromkeys(pack.difference for pack in packs) if each}
        self._column_reductions = self._reductions([*self.terms, *(pack.vectors for pack in packs)], J, self.tile)
        # The products of one panel and one tile, as [vector of rows][column][lane].
        self.dots = {each: self._tile_memory(each[0].vectors.dtype) for each in dict.fromkeys(sides) if len(each) > 1}

    def _by_point(self, vectors: Node, dtype: str, length: int) -> Buffer:
        points = self.vectors * self.lanes if vectors.axes == I else self.tile
        return self.writer.workspace(dtype, long(points) * length)

    def _panels(self, vectors: Node) -> Buffer:
        """Memory for packed vectors, as [point // lanes][component][point % lanes]."""
        return self._by_point(vectors, vectors.dtype, padded(vectors.dim))

    def _tile_memory(self, dtype: str) -> Buffer:
        return self.writer.workspace(dtype, self.block.vectors * self.tile * self.lanes)

    def _in_tile(self, r: Component, at: Node) -> Node:
        return (long(r) * self.tile + long(at)) * self.lanes

    def _in_panel(self, pack: Pack, first: Node, u: int, component: Node) -> Node:
        """Locate the point first + u, where `first` is a multiple of a power of 2 above u."""
        stride, lanes = padded(pack.vectors.dim) * self.lanes, self.lanes
        start = long(first // lanes) * stride + long(first % lanes)
        return start + component * lanes + (u // lanes * stride + u % lanes)

    def _run_length(self, width: int) -> int:
        return padded(ceil_div(width, ceil_div(width, self.run)), gemm.UNROLL)

    def _sampled(self, cloud: Node, at: Node, count: int) -> Node:
        """One of `count` points that are spread over a cloud."""
        axis, length = ("i", self.rows) if cloud.axes == I else ("j", self.columns)
        return graph.substitute([cloud], self._bind(**{axis: graph.cast(long(at) * long(length) // count, "int32")}))[0]

    def _centre(self, difference: Node) -> Centre:
        """A median of medians of the second cloud. Outliers do not move it, and whole numbers stay whole."""
        writer, cloud = self.writer, difference.args[1]
        points = [self._sampled(cloud, int32(at), 9) for at in range(9)]
        components, centre = Components(writer, self.tiling.unroll, points), writer.workspace(cloud.dtype, cloud.dim)
        with writer.count(cloud.dim) as at:
            values = [components.at(point, at) for point in points]
            middle = _median(*(_median(*values[first : first + 3]) for first in (0, 3, 6)))
            writer.store_scalar(centre, at, where(apply("abs", middle) < np.inf, middle, 0))
        is_tight = self._is_tight(difference, array(centre, cloud.dim, long(0), long(1), writer.scalar_mark()))
        with writer.count(where(is_tight, int32(cloud.dim), 0)) as at:
            writer.store_scalar(centre, at, graph.const(0, cloud.dtype))
        return Centre(centre, is_tight)

    def _is_tight(self, difference: Node, centre: Node) -> Node:
        writer, found = self.writer, self.writer.local("int32")
        writer.write(found, int32(0))
        with writer.loop(int32(0), int32(_SAMPLED), int32(self.lanes)) as first:
            # The two clouds are often one, and a point must not meet itself.
            own = self._sampled(difference.args[0], (first + writer.lane) * 2 + 1, 2 * _SAMPLED)
            others = [self._sampled(difference.args[1], int32(at), GROUP) for at in range(GROUP)]
            squares = [graph.make("reduce", (own - each,) * 2, "fma", 1, own.dtype) for each in (centre, *others)]
            components = Transposing(writer, self.tiling.unroll, squares)
            norm, *distances = (components.at(square, 0) for square in squares)
            count = functools.reduce(operator.add, (writer.lanes_where(each < norm * self.close) for each in distances))
            writer.write(found, writer.read(found) + count)
        return writer.anywhere(writer.read(found) >= _TIGHT)

    def _tight(self, pack: Pack) -> Node:
        return self.centres[pack.difference].is_tight if pack.difference else FALSE

    def _pack(self, axes: int, bindings: Bindings, first: Node) -> None:
        """Pack a point in each lane, from the place `first` on."""
        for pack in self.packs:
            if pack.vectors.axes == axes:
                self._pack_one(pack, graph.substitute([pack.vectors], bindings)[0], first)

    def _pack_one(self, pack: Pack, vectors: Node, first: Node) -> None:
        writer, memory, zero = self.writer, self.values[pack], graph.const(0, vectors.dtype)
        components = Transposing(writer, self.tiling.unroll, [vectors], streams=True)
        start = long(first) * padded(vectors.dim)
        sums = [writer.local(vectors.dtype) for _ in range(STEP)]
        for local in sums:
            writer.write(local, zero)

        def store(at: Component, u: int) -> None:
            value = components.at(vectors, at)
            value = value - writer.scalar(self.centres[pack.difference].point, at) if pack.difference else value
            writer.store(memory, start + long(at) * self.lanes, value)
            writer.write(sums[u], apply("fma", value, value, writer.read(sums[u])))

        components.each(vectors.dim, store)
        for extra in range(vectors.dim, padded(vectors.dim)):
            writer.store(memory, start + extra * self.lanes, zero)
        square = functools.reduce(operator.add, map(writer.read, sums))
        is_tame = square < float(np.finfo(vectors.dtype).max) / 8
        writer.store(self.squares[pack], long(first), where(is_tame, where(self._tight(pack), 0, square), np.nan))
        with writer.when(~is_tame), writer.count(vectors.dim) as at:
            offset = start + long(at) * self.lanes
            writer.store(memory, offset, where(is_tame, writer.vector(memory, offset), 0))

    def _begin(self, rows: Rows) -> None:
        super()._begin(rows)
        self._pack(I, self._bind(i=rows.i) | self._row_values(rows), rows.number * self.lanes)

    def _pack_tile(self, start: Node, count: Node) -> None:
        """The last column fills the last group."""
        writer = self.writer
        with writer.loop(int32(0), (count + GROUP - 1) // GROUP * GROUP, int32(self.lanes)) as first:
            bindings = self._bind(j=start + apply("minimum", first + writer.lane, count - 1))
            bindings |= self._keep(self._column_reductions, bindings, first)
            self._pack(J, bindings, first)

    def _column_values(self, at: Node) -> Bindings:
        return {
            node: graph.cast(self.writer.scalar(buffer, at), node.dtype)
            for node, buffer in self._column_reductions.items()
        }

    def _multiply(self, panel: Node, count: Node) -> None:
        top = panel * (self.block.vectors * self.lanes)
        for sides, dots in self.dots.items():
            is_tight = self._tight(sides[0])
            self._multiply_one(dots, sides, top, where(is_tight, 0, count), self.block, gemm.multiply_add)
            if sides[0].difference:
                self._multiply_one(dots, sides, top, where(is_tight, count, 0), self.narrow_block, _add_square)

    def _multiply_one(
        self,
        dots: Buffer,
        sides: Sides,
        top: Node,
        count: Node,
        block: gemm.Block,
        add: gemm.Step,
        scaled: Callable[[Node, int, Node], Node] = lambda total, r, at: total,
    ) -> None:
        """Multiply the panel whose first row is `top` by `count` columns of the tile."""
        writer, (row, column) = self.writer, sides
        depth, run = padded(row.vectors.dim, gemm.UNROLL), self._run_length(row.vectors.dim)
        with (
            writer.loop(int32(0), int32(depth), int32(run)) as begin,
            writer.loop(int32(0), count, int32(block.columns)) as first,
        ):

            def of_rows(k: Node, step: int, r: int) -> Node:
                offset = self._in_panel(row, top, r * self.lanes, long(begin) + long(k))
                return writer.vector(self.values[row], offset + step * self.lanes)

            def of_columns(k: Node, step: int, u: int) -> Node:
                offset = self._in_panel(column, first, u, long(begin) + long(k))
                return writer.scalar(self.values[column], offset + step * self.lanes)

            length = apply("minimum", depth - begin, run) if depth % run else int32(run)
            for r, sums in enumerate(gemm.product(writer, block, row.vectors.dtype, length, of_rows, of_columns, add)):
                for u, total in enumerate(sums):
                    offset = self._in_tile(r, first) + u * self.lanes
                    earlier = where(begin > 0, writer.vector(dots, offset), 0) if run < depth else 0
                    writer.store(dots, offset, scaled(total, r, first + u) + earlier)

    def _estimate(self, sides: Sides, r: Node, at: Node, row_square: Node) -> tuple[Node, Node]:
        """The product of the panel's vector r and a column, and that column's squared norm."""
        dot = self.writer.vector(self.dots[sides], self._in_tile(r, at))
        square = self.writer.scalar(self.squares[sides[1]], at)
        factor = where(self._tight(sides[0]), graph.const(1, dot.dtype), -2)
        return apply("fma", dot, factor, row_square + square) if sides[0].difference else dot, square

    def _row_squares(self, rows: Rows) -> dict[Sides, Node]:
        return {each: self.writer.vector(self.squares[each[0]], rows.number * self.lanes) for each in self.dots}

    def _append(self, memory: Buffer, start: Node, counter: Node, first: Node, listed: Sequence[Node]) -> Node:
        """List each column first + u that some lane wants, without a branch. Return the new length."""
        writer = self.writer
        length = writer.scalar(memory, counter)
        for u, each in enumerate(listed):
            writer.store_scalar(memory, start + length, first + u)
            length = length + graph.cast(writer.anywhere(each), "int32")
        writer.store_scalar(memory, counter, length)
        return length

    def _as_written(self, rows: Rows, columns: Sequence[Node], roots: Sequence[Node]) -> list[list[Node]]:
        """For each of a group of columns, these wide reductions with the template's own rounding."""
        row = self._row_values(rows)
        values = [graph.substitute(roots, self._bind(rows.i, j) | row) for j in columns]
        components = Transposing(self.writer, self.tiling.unroll, [value for each in values for value in each])
        return [[components.at(value, 0) for value in each] for each in values]


def _add_square(a: Node, b: Node, total: Node, r: int, u: int) -> Node:
    return apply("fma", a - b, a - b, total)


def _median(a: Node, b: Node, c: Node) -> Node:
    low, high = where(a < b, a, b), where(a < b, b, a)
    return where(c < low, low, where(c < high, c, high))
