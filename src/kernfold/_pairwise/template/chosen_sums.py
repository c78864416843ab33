"""A derivative of a selection on a CPU, as one gather and scatter that stores no pairs.

    out[i] = Σ_s F(x[i], y[chosen[i, s]], s),    or    out[j] = Σ of that over the (i, s) that chose j

The lanes take adjacent components of one pair. A block owns a span of the results, and adds to them in float64 in the
order of (i, s). So the threads change no bits.
"""

from __future__ import annotations

from kernfold._core.codegen.simd import AlongVectors, SimdWriter
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.problems.chosen import SLOT
from kernfold._pairwise.template.emitter import Emitter
from kernfold._pairwise.template.panels import padded

# The array (*batch, rows, slots) that comes after the layout's inputs.
CHOSEN = Buffer("chosen", "int32")


class ChosenSums(Emitter):
    writer: SimdWriter

    def add_up(self, slots: int, scatters: bool) -> None:
        writer, terms = self.writer, self.layout.problem.results
        self.batch, length = writer.block // self.row_blocks, self.columns if scatters else self.rows
        first = writer.block % self.row_blocks * self.span
        count = apply("minimum", length - first, self.span)
        totals = [writer.workspace("float64", long(count) * self._stride(term)) for term in terms]
        for term, total in zip(terms, totals, strict=True):
            with writer.count(count) as own, AlongVectors(writer, []).each(term.dim) as (_, _, place):
                writer.store(total, long(own) * self._stride(term) + place, graph.const(0, "float64"))

        rows, columns = (int32(0), self.rows), (int32(0), self.columns)
        rows, (low, high) = (rows, (first, first + count)) if scatters else ((first, first + count), columns)
        with writer.loop(*rows, int32(1)) as i, writer.count(slots) as slot:
            j = load(CHOSEN, (long(self.batch) * long(self.rows) + long(i)) * slots + long(slot))
            with writer.when((j >= low) & (j < high)):
                # Named anew, so that no column is read before the branch.
                j = writer.symbol(writer.value(j), "int32", varying=False)
                values = graph.substitute(terms, self._bind(i, j) | {SLOT: slot})
                components = AlongVectors(writer, values)
                for value, total in zip(values, totals, strict=True):
                    with components.each(value.dim) as (at, _, place):
                        offset = long((j if scatters else i) - first) * self._stride(value) + place
                        added = graph.cast(components.at(value, at), "float64")
                        writer.store(total, offset, writer.vector(total, offset) + added)

        for term, total, result in zip(terms, totals, self.layout.results, strict=True):
            with writer.count(count) as own, AlongVectors(writer, []).each(term.dim) as (at, start, place):
                value = graph.cast(writer.vector(total, long(own) * self._stride(term) + place), term.dtype)
                offset = (long(self.batch) * long(length) + long(first + own)) * term.dim
                if term.dim < writer.width:
                    writer.store(result, offset + long(at), value, writer.lane < term.dim)
                else:
                    writer.store(result, offset + start, value)

    def _stride(self, term: Node) -> int:
        return padded(term.dim, self.writer.width)
