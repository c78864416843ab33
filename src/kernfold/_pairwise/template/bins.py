"""Scattered accumulation, for a histogram that is too wide for registers.

    total[bin] += weight, with Kahan's compensation in lost[bin]

Each lane has its own bins in scratch memory, so nothing is atomic. Summing each tile apart would cost a pass over all
the bins, hence the compensation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernfold._core.codegen.vectors import Stored, long
from kernfold._core.codegen.writer import Writer, load
from kernfold._pairwise.problems.folds import FoldTerm, Sum


class Bins(NamedTuple):
    total: Stored
    lost: Stored

    def add(self, writer: Writer, terms: Sequence[FoldTerm]) -> None:
        """Each term is (weight, bin)."""
        for weight, at in terms:
            with writer.when(counts := weight.ne(0)):
                now, memory = writer.mark(), self[: 1 + weight.is_float]
                # Named anew, so that no address is computed before the branch.
                at = writer.symbol(writer.value(at), at.dtype, bool(at.axes))
                offsets = [part.start + long(at) * part.stride + long(writer.lane) for part in memory]
                total, *lost = (load(part.buffer, offset, now) for part, offset in zip(memory, offsets, strict=True))
                stepped = [writer.let(new) for (new,) in Sum().carried([total], [sum(lost, start=weight)])]
                for part, offset, new in zip(memory, offsets, stepped, strict=False):
                    writer.store(part.buffer, offset, new, counts)
