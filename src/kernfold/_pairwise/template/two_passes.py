"""The softmax of a tile in two passes, for CPUs.

    shift = max(shift, logit[j]) over the tile, keeping each logit        sum += weight[j] · exp(logit[j] - shift)

The online form waits for a maximum and then for an exponential, which is a longer chain than a core can overlap with
the next. Each pass here is short, needs few registers, and rescales nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernfold._core.codegen.vector_math.exponentials import decay
from kernfold._core.codegen.vectors import Place, Stored, assign, long
from kernfold._core.codegen.writer import Writer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._pairwise.passes.arithmetic import contract
from kernfold._pairwise.problems.folds import FoldTerm, Softmax
from kernfold._pairwise.template.emitter import Bindings
from kernfold._pairwise.template.layout import Layout

# The second pass repeats at most so many of the logit's operations for the weights.
_MAX_REPEATED = 8


def if_it_pays(writer: Writer, layout: Layout, fuses: bool) -> TwoPasses | None:
    folds = layout.problem.folds
    if layout.whole_warps or layout.problem.bvh or layout.tiling.rows > 1 or [type(f.attr) for f in folds] != [Softmax]:
        return None
    logit, *weights = folds[0].args
    shared = set(graph.walk([logit])).intersection(graph.walk(weights))
    repeated = sum(node.args[0].dim for node in shared if node.args and node.axes == I | J)
    return TwoPasses(writer, layout, fuses) if logit.dim == 1 and repeated <= _MAX_REPEATED else None


class TwoPasses:
    def __init__(self, writer: Writer, layout: Layout, fuses: bool) -> None:
        self._writer, self._tiling, self._fuses = writer, layout.tiling, fuses
        (self._fold,) = layout.problem.folds
        buffer, stride = writer.private(self._fold.args[0].dtype, layout.tiling.tile)
        self._logits = Stored(buffer, layout.tiling.tile, long(0), long(stride))

    def fold(
        self, states: Mapping[Node, Sequence[Place]], member: Node | None, count: Node, bind: Callable[[Node], Bindings]
    ) -> None:
        """Fold a tile of `count` columns into the state, in the lanes that are a `member` of its range."""
        writer, (shift, *sums) = self._writer, states[self._fold]

        def term(at: Node) -> FoldTerm:
            bound = graph.substitute(self._fold.args, bind(at))
            return bound if member is None else self._fold.attr.masked(bound, member)

        before = shift.read(writer)
        for columns in self._groups(count):
            logits = [term(at)[0] for at in columns]
            greatest = functools.reduce(functools.partial(apply, "fast_maximum"), logits, shift.read(writer))
            self._assign([shift, *(self._logits.part(at, 1) for at in columns)], [greatest, *logits])

        # As in `Softmax.step`, the shift stays finite.
        greatest = shift.read(writer)
        new = writer.let(apply("fast_minimum", greatest, -self._fold.attr.initial(self._fold.args)[0]))
        self._assign([shift, *sums], [new, *(total.read(writer) * decay(before - new) for total in sums)])
        # A logit of infinity is still above the shift, so it is taken out and added now.
        with writer.when(greatest > new), writer.count(count) as at:
            kept = self._logits.part(at, 1)
            logit = kept.read(writer)
            added = (where(logit > new, logit * weight, 0) for weight in term(at)[1:])
            totals = [total.read(writer) + each for total, each in zip(sums, added, strict=True)]
            self._assign(sums, totals)
            self._assign([kept], [where(logit > new, -math.inf, logit)])

        for columns in self._groups(count):
            totals = [total.read(writer) for total in sums]
            for at in columns:
                scale = decay(self._logits.part(at, 1).read(writer) - new)
                totals = [total + scale * weight for total, weight in zip(totals, term(at)[1:], strict=True)]
            self._assign(sums, contract(totals) if self._fuses else totals)

    def _groups(self, count: Node) -> Iterator[list[Node]]:
        """The body of a loop over the columns, several at a time, and then that of a loop over the rest."""
        begin = int32(0)
        for width in dict.fromkeys((self._tiling.columns, 1)):
            with self._writer.loop(begin, begin := count - count % width, int32(width)) as at:
                yield [at + u for u in range(width)]

    def _assign(self, places: Sequence[Place], values: Sequence[Node]) -> None:
        assign(self._writer, self._tiling.unroll, places, values)
