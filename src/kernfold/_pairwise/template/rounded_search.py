"""Filter and refine with a GEMM of 16-bit integers, of which x86 multiplies twice as many at once as of floats.

    q = round(L x / |x|),    so that    | x · y - |x| |y| (q_x · q_y) / L² | <= (2 η + η²) |x| |y|,    η = √D / (2 L)

By Cauchy-Schwarz no component or partial sum overflows. The results are those of `panel_search.py`, and so exact. A
block that lists too many columns under this wider bound goes on with the GEMM of floats.
"""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from kernfold._core.codegen import gemm
from kernfold._core.codegen.simd import SimdWriter
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.panels import Sides
from kernfold._pairwise.problems.wide import Pack
from kernfold._pairwise.template.layout import Layout
from kernfold._pairwise.template.panel_search import PanelSearch, underflow
from kernfold._pairwise.template.panels import GROUP, padded
from kernfold._pairwise.template.tile_loop import Rows

# L leaves room below 2¹⁵ for the rounding of the norm.
_LENGTH = 32000
# Adding this rounds a float to a whole number, which its last bits then hold.
_ROUNDER = 1.5 * 2**23
# The share of needless columns at which refining them takes as long as the integers save.
_NEEDLESS = 0.2


def _in_pairs(pack: Pack) -> Pack:
    """It stands for the rounded vectors, with two components in each word."""
    vectors = pack.vectors
    return pack._replace(vectors=graph.make("pairs", (vectors,), None, ceil_div(vectors.dim, 2), "int32"))


class RoundedSearch(PanelSearch):
    def __init__(self, writer: SimdWriter, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        self._units = {pack: self._by_point(pack.vectors, "float32", 1) for pack in self.packs}
        self.values |= {each: self._panels(each.vectors) for each in map(_in_pairs, self.packs)}
        # Whether the block has gone over to floats, and the groups that it has refined in this tile.
        self._is_fine, self._refined = writer.local("bool"), writer.local("int32")
        writer.write(self._is_fine, functools.reduce(operator.or_, map(self._tight, self.packs)))

    @property
    def _is_rounded(self) -> Node:
        return ~self.writer.anywhere(self.writer.read(self._is_fine))

    def _pack_one(self, pack: Pack, vectors: Node, first: Node) -> None:
        super()._pack_one(pack, vectors, first)
        with self.writer.when(self._is_rounded):
            self._round(pack, first)

    def _round(self, pack: Pack, first: Node) -> None:
        writer, pairs = self.writer, _in_pairs(pack)
        unit = apply("sqrt", writer.vector(self.squares[pack], first) + underflow(pack.vectors)) / _LENGTH
        writer.store(self._units[pack], long(first), unit)
        scale = writer.let(where(unit > 0, 1 / unit, 0))
        with writer.count(padded(pairs.vectors.dim, gemm.UNROLL)) as at:
            offsets = (self._in_panel(pack, first, 0, long(at) * 2 + u) for u in range(2))
            rounded = (apply("fma", writer.vector(self.values[pack], each), scale, _ROUNDER) for each in offsets)
            word = writer.paired(*(apply("bitcast", each, dtype="int32") for each in rounded))
            writer.store(self.values[pairs], self._in_panel(pairs, first, 0, long(at)), word)

    def _fold_tile(self, start: Node, count: Node, is_last: Node) -> None:
        writer = self.writer
        writer.write(self._refined, int32(0))
        super()._fold_tile(start, count, is_last)
        # In random order, the n-th column is among a row's k least so far with the probability k / n.
        seen, columns, refined = (
            graph.cast(each, "float32")
            for each in (start % self.span + count // 2 + 1, self.vectors * count, writer.read(self._refined) * GROUP)
        )
        expected = 1.5 * self.lanes * self.selection.attr.slots / seen
        writer.write(self._is_fine, writer.read(self._is_fine) | (refined > columns * (expected + _NEEDLESS)))

    def _refine(self, rows: Rows, head: Node, count: Node) -> None:
        super()._refine(rows, head, count)
        self.writer.write(self._refined, self.writer.read(self._refined) + 1)

    def _multiply(self, panel: Node, count: Node) -> None:
        writer, top = self.writer, panel * (self.block.vectors * self.lanes)
        super()._multiply(panel, where(self._is_rounded, 0, count))
        for (row, column), dots in self.dots.items():

            def scaled(total: Node, r: int, at: Node, row: Pack = row, column: Pack = column) -> Node:
                unit = writer.vector(self._units[row], top + r * self.lanes)
                return graph.cast(total, "float32") * unit * writer.scalar(self._units[column], at)

            self._multiply_one(
                dots,
                (_in_pairs(row), _in_pairs(column)),
                top,
                where(self._is_rounded, count, 0),
                self.block._replace(unroll=2),  # LLVM reorders longer sums of integers, and runs out of registers.
                lambda a, b, total, *_: total + writer.dot_of_pairs(a, b),
                scaled,
            )

    def _dot_error(self, sides: Sides) -> Node:
        share = math.sqrt(sides[0].vectors.dim) / (2 * _LENGTH)
        rounding = (2 * share + share**2) * 1.01 + 16 * float(np.finfo("float32").eps)
        return super()._dot_error(sides) + where(self._is_rounded, graph.const(rounding, "float32"), 0)
