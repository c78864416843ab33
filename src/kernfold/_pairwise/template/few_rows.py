"""Wide vectors on a CPU, with too few rows to fill the lanes, such as one query of a large corpus.

    leaf[i, j] = Σ_c f(x[i, c], y[j, c]),    with a column j in each lane, and c in order

That is one pass over the columns where they lie, at the speed of memory. The leaves have the bits that the template
gives them. Only the narrow rest of the formula is computed with a row in each lane.

With narrow vectors, the leaves are the numbers of a pair, such as the value of a kernel.
"""

from __future__ import annotations

from kernfold._core.codegen.simd import SimdWriter, Transposing
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.template.emitter import Bindings
from kernfold._pairwise.template.layout import Layout
from kernfold._pairwise.template.tile_loop import TileLoop


class FewRows(TileLoop):
    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics, height: int) -> None:
        """There are at most `height` rows, which is no more than the lanes."""
        super().__init__(writer, layout, numerics)
        self._height = height
        self._values = {leaf: writer.workspace(leaf.dtype, height * self.tile) for leaf in self.leaves}

    def _fold_tile(self, start: Node, count: Node, is_last: Node) -> None:
        writer, written = self.writer, [leaf.attr.written for leaf in self.leaves]
        kept = [
            {node: graph.cast(writer.scalar(buffer, r), node.dtype) for node, buffer in self._row_reductions.items()}
            for r in range(self._height)
        ]
        with writer.loop(int32(0), count, int32(self.lanes)) as first:
            j, places, values = start + apply("minimum", first + writer.lane, count - 1), [], []
            for r in range(self._height):
                values += graph.substitute(written, self._bind(self._row_at(int32(r)), j) | kept[r])
                places += [(buffer, long(first) + r * self.tile) for buffer in self._values.values()]
            components = Transposing(writer, self.tiling.unroll, values, streams=True)
            for (buffer, offset), value in zip(places, values, strict=True):
                writer.store(buffer, offset, components.at(value, 0))

        def column(at: Node) -> tuple[Node, Bindings]:
            leaves = {}
            for leaf, buffer in self._values.items():
                leaves[leaf] = writer.scalar(buffer, at)
                for r in range(1, self._height):
                    leaves[leaf] = where(writer.lane.eq(r), writer.scalar(buffer, at + r * self.tile), leaves[leaf])
            return start + at, leaves

        self._sweep(self._rows(int32(0)), count, column)
