"""On a GPU, a kernel before the epilogue adds up the splits of wide sums.

    partial[i, 0, c] = partial[i, 0, c] + partial[i, 1, c] + ...,   with blocks of their own for each few components c

The epilogue has one lane for each row, which would wait for every component of every split in turn.
"""

from __future__ import annotations

from collections.abc import Callable

from kernfold._core.codegen.vectors import Place, Registers, long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.template.epilogue import Epilogue
from kernfold._pairwise.template.layout import MERGED_AT_ONCE

_SPLITS_IN_A_GROUP = 32


class MergingEpilogue(Epilogue):
    def merge(self) -> None:
        writer, rows, parts = self.writer, self.tiling.rows, self.layout.merged_parts
        first, owner = writer.block % parts * MERGED_AT_ONCE, writer.block // parts

        def unit(split: Node) -> Node:
            return long(owner // rows * self.splits + split) * rows + long(owner % rows)

        for fold in self.layout.merged:
            zero = graph.const(0, fold.args[0].dtype)
            with writer.loop(first, apply("minimum", first + MERGED_AT_ONCE, fold.args[0].dim), int32(1)) as c:
                total, group = ([Registers([writer.local(zero.dtype)])] for _ in range(2))
                self._assign(total, [zero])
                with writer.loop(int32(0), self.splits, int32(_SPLITS_IN_A_GROUP)) as start:
                    self._assign(group, [zero])
                    with writer.loop(start, apply("minimum", start + _SPLITS_IN_A_GROUP, self.splits), int32(1)) as at:
                        self._step(fold, group, [self._read([self._totals(fold, unit(at))[0].part(c, 1)])])
                    self._step(fold, total, [self._read(group)])
                self._assign([self._totals(fold, unit(int32(0)))[0].part(c, 1)], self._read(total))

    def _merged(self, fold: Node, unit: Callable[[Node], Node]) -> list[Place]:
        return [*self._totals(fold, unit(int32(0)))] if fold in self.layout.merged else super()._merged(fold, unit)
