"""The kernels that decide which pairs of cells interact through their nodes, and list them as ranges.

A dual tree traversal accepts two cells that are further apart than both their clearances, if intervals prove the kernel
smooth between them. Otherwise it splits the one with the greater clearance. Parts of accepted cells would be accepted
too, so a cell can find its own list from its parent alone, and all cells walk the other tree at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, where
from kernfold._pairwise.passes.enclosures import TRUE
from kernfold._pairwise.problems.separation import Separation
from kernfold._pairwise.template.chebyshev import Grid
from kernfold._pairwise.template.pair_kernel import Box, PairKernel
from kernfold._pairwise.template.radix_tree import CHILD, FIRST, LAST, NEXT, PARENT, count, top
from kernfold._pairwise.template.tables import Item, Table

# Cells are left out where the kernel, times the greatest weight, is below this share of the error that is allowed.
_NEGLIGIBLE = 0.1


def diagonal(item: Item, separation: Separation, x: Table, y: Table, *tables: Table) -> None:
    """For each row, a little more than the distance to the columns that the formula tells by their index."""
    *given, distances = tables
    known, found = PairKernel(separation, given).known, []
    for shift in graph.substitute(separation.diagonals, known):
        (j,) = item.scalars(item.at + shift)
        distance = Box(*[x.row(item.at)] * 2).gap(Box(*[y.row(j)] * 2))
        found.append(where((j >= 0) & (j < y.length), distance * 1.001, 0))
    distances.put(item.at, graph.reduce("maximum", graph.cat(found)), item.exists)


class _Cell(NamedTuple):
    box: Box
    clearance: Node
    priority: Node
    is_points: Node

    @classmethod
    def of(cls, tree: Sequence[Table], cell: Node) -> _Cell:
        cells, boxes, clearances = tree
        return cls(Box.of(boxes, cell), clearances[cell, 0], clearances[cell, 1], cell > top(cells))


class _List:
    """Intervals of columns. Neighbours are joined."""

    def __init__(self, item: Item, first: Node, intervals: Table | None) -> None:
        self._intervals, self.end, self._stop = intervals, item.variable(first), item.variable(-1)

    def add(self, start: Node, stop: Node, only: Node) -> None:
        held = self._stop.get()
        is_new = only & start.ne(held)
        end = self.end.get() + graph.cast(is_new, "int32")
        if self._intervals:
            self._intervals.put(end - 1, start, is_new)
            self._intervals.put(end - 1, stop, only, 1)
        self.end.set(end)
        self._stop.set(where(only, stop, held))


def traverse(item: Item, separation: Separation, grid: Grid, is_listing: bool, *tables: Table) -> None:
    """Count each cell's intervals and pairs, or else list the intervals within its spans.

    The tables are the two trees, the kernel's typical size, the allowed error, the distance that must stay near, a
    typical weight over the greatest, and the parameters. The last two are the counts and the pairs, or else the spans
    and the intervals. Row c of the counts or spans is cell c's far field, whose columns are the nodes of all cells and
    then the points. The near fields follow.
    """
    targets, sources = tables[:3], tables[3:6]
    typical, allowed, nearest, evenness, *given = tables[6:-2]
    kernel, cells, cell = PairKernel(separation, given), sources[0], item.at
    limits = typical.row(0) * (allowed[0, 0] * evenness[0, 0] * _NEGLIGIBLE)
    target, parent = _Cell.of(targets, cell), _Cell.of(targets, targets[0][cell, PARENT])

    def verdict(x: _Cell, y: _Cell) -> list[Node]:
        """Whether the pair is accepted, and whether it is worth computing."""
        gap, is_negligible = x.box.gap(y.box), kernel.is_below(x.box, y.box, limits)
        is_apart = gap > nearest[0, 0] if separation.diagonals else TRUE
        is_clear = (gap >= x.clearance) & (gap >= y.clearance) & kernel.is_smooth(x.box, y.box)
        is_accepted = is_apart & (is_clear | is_negligible) | x.is_points & y.is_points
        return item.scalars(graph.cat([is_accepted, ~(is_apart & is_negligible)]))

    places = cell, cell + targets[0].length // 3
    far, near = (
        _List(item, tables[-2][place, 0] if is_listing else int32(0), tables[-1] if is_listing else None)
        for place in places
    )
    columns, end = item.variable(graph.const(0, "float32")), top(cells)
    exists = item.exists & (count(targets[0], cell) > 0)
    with item.walk(where(exists, cells[end, CHILD], end), end, cells) as (at, walks, cursor):
        source = _Cell.of(sources, at)
        # The traversal has met this source with the parent, or before, if it split the source's parent first.
        is_covered = (sources[2][cells[at, PARENT], 1] > parent.priority) & verdict(parent, source)[0]
        is_accepted, counts = verdict(target, source)
        is_met = ~is_covered & ~(source.priority > parent.priority)
        descends = ~is_covered & (~is_met | ~is_accepted & (source.priority > target.priority))
        cursor.set(where(descends, cells[at, CHILD], cells[at, NEXT]))

        takes = walks & is_met & is_accepted & counts
        as_points = source.is_points | (count(cells, at) <= grid.nodes)
        first, last, is_near = cells[at, FIRST], cells[at, LAST], target.is_points & as_points
        start = where(as_points, (end + 1) * grid.stride + first, at * grid.stride)
        length = where(as_points, last - first, grid.nodes)
        far.add(start, start + length, takes & ~is_near)
        near.add(first, last, takes & is_near)
        columns.set(columns.get() + graph.cast(where(takes, length, 0), "float32"))
    if not is_listing:
        tables[-2].put(places[0], far.end.get(), item.exists)
        tables[-2].put(places[1], near.end.get(), item.exists & target.is_points)
        rows = where(target.is_points, count(targets[0], cell), grid.stride)
        tables[-1].put(cell, columns.get() * graph.cast(rows, "float32"), item.exists)


def spread(item: Item, grid: Grid, spans: Table, leaves: Table, of_nodes: Table, far: Table, near: Table) -> None:
    """Give each node its cell's span, and each point those of its leaf."""
    of_nodes.put(item.at, spans.row(item.at // grid.stride), item.exists & (item.at < of_nodes.length))
    leaf, capacity = leaves[item.at, 0], spans.length // 4
    for table, first in ((far, 2 * capacity), (near, 3 * capacity)):
        table.put(item.at, spans.row(first + leaf), item.exists & (item.at < leaves.length))
