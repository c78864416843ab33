"""What the kernels of the template share: addressing operands, looping over ranges, and updating the folds' states."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence

from kernfold._core.codegen.vectors import Components, Place, Registers, Stored, array, assign, long
from kernfold._core.codegen.writer import Buffer, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.passes.arithmetic import contract
from kernfold._pairwise.problems.folds import FoldTerm, parts
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.template.layout import MAX_K_IN_BATCHES, WARP, Layout, scratch_dtype
from kernfold._pairwise.template.top_k import SortingQueue, TopKQueue
from kernfold._pairwise.template.traversal import BvhTraversal

Bindings = dict[Node, Node]


def _same(span: Sequence[Node], other: Sequence[Node]) -> Node:
    return span[0].eq(other[0]) & span[1].eq(other[1])


class Emitter:
    """Writes one kernel. A `unit` numbers the scratch memory of one row of each lane, in one split of the columns."""

    batch: Node  # the block's entry of the flattened batch

    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics) -> None:
        self.writer, self.layout, self.numerics = writer, layout, numerics
        self.tiling = layout.tiling
        # The template keeps the states of these folds. The others are top-k lists in memory, or sums on tensor cores.
        self.folds = [fold for fold in layout.problem.folds if fold not in layout.lists]
        self.rows, self.columns, self.row_blocks, self.splits, self.span = (
            graph.cast(writer.size(name), "int32") for name in ("rows", "columns", "row_blocks", "splits", "span")
        )
        self.copies = graph.cast(writer.size("copies"), "int32") if layout.problem.bvh else int32(1)

    def _row(self, row_block: Node, r: Node) -> Node:
        place = (row_block % self.row_blocks * self.tiling.rows + r) * self.writer.lanes + self.writer.lane
        return place // self.copies

    def _packet(self, row_block: Node) -> tuple[Node, Node]:
        """The places of the rows that go through the columns together: a block's, or in a BVH a warp's."""
        writer, height = self.writer, self.writer.lanes * self.tiling.rows
        top = row_block % self.row_blocks * height
        if self.layout.problem.bvh and self.layout.whole_warps:
            top, height = top + writer.lane // WARP * WARP, apply("minimum", height, WARP)
        top = apply("minimum", top // self.copies, self.rows - 1)
        return top, top + apply("minimum", self.rows - top, height // self.copies)

    def _row_at(self, place: Node) -> Node:
        """The row that a lane has. Lanes past the last one repeat it."""
        place, bvh = apply("minimum", place, self.rows - 1), self.layout.problem.bvh
        return self._number(bvh.order, place) if bvh else place

    def _bind(self, i: Node | None = None, j: Node | None = None) -> Bindings:
        """The indices, and the operands that they locate, for one row, column or pair."""
        indices = {axis: at for axis, at in (("i", i), ("j", j)) if at is not None}
        bindings = {graph.index(axis): at for axis, at in indices.items()}
        lengths = {"i": self.rows, "j": self.columns}
        for node, buffer in self.layout.inputs.items():
            if set(node.attr.axes) <= indices.keys():
                position = long(0)
                for axis in node.attr.axes:
                    position = long(indices[axis]) + (0 if position.equals(0) else position * long(lengths[axis]))
                bindings[node] = array(buffer, node.dim, self._batch_start(buffer) + position * node.dim, long(1))
        return bindings

    def _batch_start(self, buffer: Buffer) -> Node:
        start, rest = long(0), self.batch
        for axis in reversed(range(0 if buffer.inline else self.layout.rank)):
            length = graph.cast(self.writer.size(f"batch{axis}"), "int32")
            start = start + long(rest % length) * self.writer.size(f"{buffer.name}_stride{axis}")
            rest = rest // length
        return start

    def _entry(self, table: Node, at: Node) -> list[Node]:
        """Load one (start, stop) from a table of the ranges."""
        buffer = self.layout.inputs[table]
        return [load(buffer, self._batch_start(buffer) + long(at) * 2 + end) for end in range(2)]

    def _number(self, table: Node, at: Node) -> Node:
        buffer = self.layout.inputs[table]
        return load(buffer, self._batch_start(buffer) + long(at))

    @contextlib.contextmanager
    def _intervals(
        self, row_block: Node, rows: Sequence[Node], columns: tuple[Node, Node], traversal: BvhTraversal | None
    ) -> Iterator[tuple[Node, Node, Sequence[Node | None]]]:
        """Loop over the intervals of columns that the block computes, and say which of a lane's rows take part.

        A block's rows may lie in several clusters. They take turns, and the others are masked meanwhile.
        """
        (first, last), (top, bottom) = columns, self._packet(row_block)
        middle = top + (bottom - top) // 2
        if not self.layout.problem.ranges:
            with self._tiles(traversal, first, last, middle, None) as (first, last):
                yield first, last, [None] * len(rows)
            return
        writer, (spans, intervals) = self.writer, self.layout.problem.ranges
        own = [self._entry(spans, i) for i in rows]
        with writer.loop(top, bottom, int32(1)) as row:
            span = self._entry(spans, row)
            repeats = (row > top) & _same(span, self._entry(spans, apply("maximum", row - 1, top)))
            with writer.loop(span[0], graph.where(repeats, span[0], span[1]), int32(1)) as at:
                start, stop = self._entry(intervals, at)
                members = [_same(span, each) for each in own]
                leader = graph.where(_same(span, self._entry(spans, middle)), middle, row)
                start, stop = apply("maximum", start, first), apply("minimum", stop, last)
                with self._tiles(traversal, start, stop, leader, members[0]) as (start, stop):
                    yield start, stop, members

    def _tiles(
        self, traversal: BvhTraversal | None, first: Node, last: Node, leader: Node, member: Node | None
    ) -> contextlib.AbstractContextManager[tuple[Node, Node]]:
        """The parts of an interval that pruning leaves, the nearest to the row at the place `leader` first."""
        if traversal and (bvh := self.layout.problem.bvh):
            return traversal.tiles(first, last, self._number(bvh.homes, leader), member)
        return contextlib.nullcontext((first, last))

    def _scratch(self, role: str, node: Node, unit: Node) -> Stored:
        dtype, lanes = scratch_dtype(node), long(self.writer.lanes)
        column = unit * self.layout.widths[dtype] + self.layout.first_column[role, node]
        return Stored(self.layout.scratch[dtype], node.dim, column * lanes, lanes)

    def _totals(self, fold: Node, unit: Node) -> list[Stored]:
        return [self._scratch("total", part, unit) for part in parts(fold)]

    def _list(self, fold: Node, unit: Node) -> TopKQueue:
        kind = SortingQueue if fold.attr.slots > MAX_K_IN_BATCHES else TopKQueue
        return kind(self.writer, self.layout, fold, self._totals(fold, unit))

    def _running(self, fold: Node, unit: Node, role: str = "running") -> list[Place]:
        return [
            Registers([self.writer.local(part.dtype) for _ in range(part.dim)])
            if part.dim <= self.tiling.unroll
            else self._scratch(role, part, unit)
            for part in parts(fold)
        ]

    def _read(self, state: Sequence[Place]) -> list[Node]:
        return [place.read(self.writer) for place in state]

    def _unrolled(self, vector: Node) -> list[Node]:
        return Components(self.writer, self.tiling.unroll, [vector]).unrolled(vector)

    def _assign(self, places: Sequence[Place], values: Sequence[Node]) -> None:
        assign(self.writer, self.tiling.unroll, places, values)

    def _reset(self, fold: Node, state: Sequence[Place]) -> None:
        initial = zip(fold.attr.initial(fold.args), parts(fold), strict=True)
        self._assign(state, [graph.broadcast(value, part.dim) for value, part in initial])

    def _stepped(self, fold: Node, state: Sequence[Place], terms: Sequence[FoldTerm]) -> Sequence[Node]:
        stepped: Sequence[Node] = fold.attr.step(self._read(state), terms)
        return contract(stepped) if self.numerics.fp_contract else stepped

    def _step(self, fold: Node, state: Sequence[Place], terms: Sequence[FoldTerm]) -> None:
        self._assign(state, self._stepped(fold, state, terms))

    def _may_change(self, fold: Node, state: Sequence[Place], terms: Sequence[FoldTerm]) -> Node:
        held = self._read(state)
        test = functools.reduce(operator.or_, (fold.attr.may_change(held, term) for term in terms))
        return Components(self.writer, self.tiling.unroll, [test]).at(test, 0)

    def _select(self, fold: Node, state: Sequence[Place], term: FoldTerm) -> None:
        with self.writer.when(self._may_change(fold, state, [term])):
            self._step(fold, state, [term])
