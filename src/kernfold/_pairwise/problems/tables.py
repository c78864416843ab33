"""The gradient of a large table, without a copy of the table for each row.

    block[i, c] = Σ_j where(c[i, j] == c, g[i, j], 0)          table[r, c] = Σ_i where(r[i] == r, block[i, c], 0)

r stands for the indices that are the same throughout a row, and c for the others. Both sums are histograms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernfold._core.ir.graph import J, Node
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.passes.one_hot import as_spreads, flat, spread
from kernfold._pairwise.problems.folds import Sum
from kernfold._pairwise.problems.problem import Problem, operand, swap_axes

# Each row may have its own gradient of a table with so many entries.
_MAX_COPIED = 256


class Block(NamedTuple):
    """What one lookup adds to the gradient of a table."""

    target: int  # the table's position among the operands
    axis: str  # the one that plays the part of i
    results: tuple[Node, Node]  # block and r
    # The table's shape, and its axes in the order of c and then r.
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def totals(self) -> Problem:
        """From block (..., M, C) and r (..., M, 1) to (..., C, R). The first comes with an axis of one component."""
        block, label = operand(0, "ji", 1, self.results[0].dtype), operand(1, "j", 1, "int32")
        return Problem((block, label), tuple(Sum()(spread(block, label, math.prod(self.shape) // self.results[0].dim))))

    def arranged(self, totals: AnyArray) -> AnyArray:
        """The totals as a flattened table."""
        batch, order = tuple(totals.shape[:-2]), list(self.order)
        table = totals.reshape(*batch, *(self.shape[axis] for axis in order))
        for axis in range(len(order)):
            at = order.index(axis)
            table, order[axis], order[at] = table.swapaxes(len(batch) + axis, len(batch) + at), axis, order[axis]
        return table.reshape(*batch, math.prod(self.shape))


def blocks(table: Node, cotangent: Node, axes: str, is_summed: bool) -> list[Block] | None:
    """None unless the table is large and only looked up. The rows may be any of `axes`, and the first wins a tie."""
    terms = as_spreads(cotangent) if table.dim > _MAX_COPIED and not table.attr.layout else None
    if not terms or any(at.op != "flat" for at in terms):
        return None
    return [
        min((_block(table, value, at, axis, is_summed) for axis in axes), key=lambda each: each.results[0].dim)
        for at, value in terms.items()
    ]


def _block(table: Node, value: Node, at: Node, axis: str, is_summed: bool) -> Block:
    value, at = swap_axes([value, at]) if axis == "j" else (value, at)
    indices, shape = at.args[::2], tuple(length.attr for length in at.args[1::2])
    moving = [k for k, index in enumerate(indices) if index.axes & J]
    steady = [k for k in range(len(shape)) if k not in moving]
    column, row = (flat([indices[k] for k in own], [shape[k] for k in own]) for own in (moving, steady))
    width = math.prod(shape[k] for k in moving)
    block = spread(value, column, width) if width > 1 else value
    return Block(table.attr.position, axis, (Sum()(block)[0] if is_summed else block, row), shape, (*moving, *steady))
