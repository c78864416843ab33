"""What the CPU's kernels for wide vectors share. Each takes the place of the template's main loop, before its epilogue.

    for each tile of columns:    for each panel of the block's rows:    compute the leaves, and fold the terms

A panel is a few vectors of rows, which the epilogue knows as one of its blocks. A block here has many panels, so that
they share the work on a tile. The folds' states therefore stay in scratch memory between tiles.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from kernfold._core.codegen.simd import SimdWriter, Transposing
from kernfold._core.codegen.vectors import Components, Place, assign, long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, Node, apply
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.panels import is_wide_reduction
from kernfold._pairwise.template.emitter import Bindings, Emitter
from kernfold._pairwise.template.layout import Layout, scratch_dtype
from kernfold._pairwise.template.top_k import TopKQueue

# The size that these kernels take after the layout's: the panels in a block.
PANELS = "panels"
# The columns that are folded in one turn of a sum's loop.
_AT_ONCE = 8

_Part = TypeVar("_Part")


class Rows(NamedTuple):
    """One vector of the block's rows."""

    number: Node  # within the block
    unit: Node  # see `Emitter`
    i: Node


class TileLoop(Emitter, abc.ABC):
    writer: SimdWriter

    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        self.lanes, self.tile = writer.width, layout.tiling.tile
        most = graph.cast(writer.size(PANELS), "int32")
        groups = (self.row_blocks - 1) // most + 1
        self._first_panel, self._split = writer.block % groups * most, writer.block // groups % self.splits
        self.batch = writer.block // groups // self.splits
        self.panels = apply("minimum", self.row_blocks - self._first_panel, most)
        self.vectors = self.panels * self.tiling.rows
        self.terms = [arg for fold in layout.problem.folds for arg in fold.args]
        self.leaves = [node for node in layout.problem.packed if node.op == "product"]
        inside = [*self.terms, *(node.attr.written for node in layout.problem.packed)]
        self._row_reductions = self._reductions(inside, I, self.vectors * self.lanes)
        self._wide_rows = [node for node in layout.row_values if node.dim > self.tiling.unroll]
        self._queues = {fold: self._by_row(fold.args[0].dtype, "int32") for fold in layout.lists}

    def fold(self) -> None:
        writer = self.writer
        with writer.count(self.vectors) as number:
            self._begin(self._rows(number))
        first = self._split * self.span
        last = first + apply("minimum", self.columns - first, self.span)
        with writer.loop(first, last, int32(self.tile)) as start:
            self._fold_tile(start, writer.let(apply("minimum", last - start, self.tile)), last - start <= self.tile)

    @abc.abstractmethod
    def _fold_tile(self, start: Node, count: Node, is_last: Node) -> None: ...

    def _by_row(self, *dtypes: str) -> list[Buffer]:
        return [self.writer.workspace(dtype, self.vectors * self.lanes) for dtype in dtypes]

    def _reductions(self, roots: Sequence[Node], axes: int, length: Node | int) -> dict[Node, Buffer]:
        """Memory for the wide reductions of one axis, such as norms, so that each is computed once."""
        found = graph.frontier(roots, lambda node: is_wide_reduction(node) and node.axes == axes)
        return {node: self.writer.workspace(scratch_dtype(node), length) for node in found}

    def _keep(self, reductions: dict[Node, Buffer], bindings: Bindings, offset: Node) -> Bindings:
        """Compute reductions for a point in each lane, store them, and return them."""
        values = graph.substitute(list(reductions), bindings)
        components = Transposing(self.writer, self.tiling.unroll, values, streams=True)
        kept = {node: components.at(value, 0) for node, value in zip(reductions, values, strict=True)}
        for node, buffer in reductions.items():
            self.writer.store(buffer, long(offset), graph.cast(kept[node], buffer.dtype))
        return kept

    def _rows(self, number: Node) -> Rows:
        panel, r = self._first_panel + number // self.tiling.rows, number % self.tiling.rows
        unit = long((self.batch * self.row_blocks + panel) * self.splits + self._split) * self.tiling.rows + long(r)
        return Rows(number, unit, self.writer.let(self._row_at(self._row(panel, r))))

    def _row_values(self, rows: Rows) -> Bindings:
        """What `_begin` has kept of the rows."""
        return {
            node: graph.cast(self.writer.vector(buffer, rows.number * self.lanes), node.dtype)
            for node, buffer in self._row_reductions.items()
        }

    def _begin(self, rows: Rows) -> None:
        bindings = self._bind(i=rows.i)
        bindings |= self._keep(self._row_reductions, bindings, rows.number * self.lanes)
        for node in self._wide_rows:
            copy = self._scratch("row", node, rows.unit)
            self._assign([copy], [graph.cast(graph.substitute([node], bindings)[0], copy.buffer.dtype)])
        for fold in self.folds:
            self._reset(fold, self._totals(fold, rows.unit))
        for fold, buffers in self._queues.items():
            (queue := self._list(fold, rows.unit)).reset()
            for buffer, local in zip(buffers, queue.registers, strict=True):
                self.writer.store(buffer, long(rows.number * self.lanes), self.writer.read(local))

    def _worst(self, fold: Node, rows: Rows) -> Node:
        """The value that a term must beat to change a selection."""
        if fold in self._queues:
            return self.writer.vector(self._queues[fold][0], rows.number * self.lanes)
        return self.writer.let(self._unrolled(self._totals(fold, rows.unit)[0].read(self.writer))[-1])

    @contextlib.contextmanager
    def _resumed(self, rows: Rows) -> Iterator[dict[Node, TopKQueue]]:
        writer, offset = self.writer, long(rows.number * self.lanes)
        queues = {fold: self._list(fold, rows.unit) for fold in self._queues}
        kept = [pair for fold in queues for pair in zip(self._queues[fold], queues[fold].registers, strict=True)]
        for buffer, local in kept:
            writer.write(local, writer.vector(buffer, offset))
        yield queues
        for buffer, local in kept:
            writer.store(buffer, offset, writer.read(local))

    def _sweep(
        self,
        rows: Rows,
        count: Node,
        column: Callable[[Node], tuple[Node, Bindings]],
        outputs: Sequence[tuple[Node, Callable[[Node], Place]]] = (),
    ) -> None:
        """Fold `count` columns into the rows. `column` gives each one's j and leaves. `outputs` are also stored."""
        writer, unroll = self.writer, self.tiling.unroll
        selections = [fold for fold in self.layout.problem.folds if fold.attr.selects]
        sums = [fold for fold in self.folds if not fold.attr.selects and fold.args[0].op != "weighted"]
        own = {fold: _unweighted(fold, fold.args) for fold in (*sums, *selections)}
        args = [*itertools.chain(*own.values()), *(node for node, _ in outputs)]
        row = self._row_values(rows)
        for node in self._wide_rows:
            row[node] = graph.cast(self._scratch("row", node, rows.unit).read(writer), node.dtype)
        running = {fold: _unweighted(fold, self._running(fold, rows.unit)) for fold in sums}
        for fold, state in running.items():
            initial = zip(fold.attr.initial(own[fold]), own[fold], strict=True)
            self._assign(state, [graph.broadcast(value, arg.dim) for value, arg in initial])

        def step(positions: Sequence[Node]) -> None:
            bound = [self._bind(rows.i, j) | row | given for j, given in map(column, positions)]
            pairs = [dict(zip(args, graph.substitute(args, each), strict=True)) for each in bound]
            terms = {fold: [[pair[arg] for arg in own[fold]] for pair in pairs] for fold in own}
            places = [place for fold in sums for place in running[fold]]
            values = [value for fold in sums for value in self._stepped(fold, running[fold], terms[fold])]
            places += [place(at) for at in positions for _, place in outputs]
            values += [pair[node] for pair in pairs for node, _ in outputs]
            assign(writer, unroll, places, values)
            for fold in selections:
                (term,) = terms[fold]
                components = Components(writer, unroll, term)
                term = [graph.cat(components.unrolled(part)) if part.dim <= unroll else part for part in term]
                if fold in queues:
                    queues[fold].offer([term], are_last=False)
                else:
                    self._select(fold, self._totals(fold, rows.unit), term)

        is_short = not selections and graph.size(args, unroll) <= 100
        whole = count - count % _AT_ONCE if is_short else int32(0)
        with self._resumed(rows) as queues:
            if is_short:
                with writer.loop(int32(0), whole, int32(_AT_ONCE)) as at:
                    step([at + u for u in range(_AT_ONCE)])
            with writer.loop(whole, count, int32(1)) as at:
                step([at])
        for fold, state in running.items():
            self._step(fold, _unweighted(fold, self._totals(fold, rows.unit)), [self._read(state)])


def _unweighted(fold: Node, parts: Sequence[_Part]) -> list[_Part]:
    """The parts of a fold's term or state that no GEMM sums."""
    return [part for part, arg in zip(parts, fold.args, strict=True) if arg.op != "weighted"]
