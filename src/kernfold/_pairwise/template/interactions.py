"""The kernels that decide which pairs of cells interact through their nodes, and list them as ranges.

Each cell has a clearance: the distance from which interpolating on it is accurate enough. That is measured, by probing
the formula, so it is 0 for a wide Gaussian, about a cell's size for 1 / r, and unbounded for many waves in one cell.

A dual tree traversal accepts two cells that are further apart than both clearances, if intervals prove the kernel
smooth between them. Otherwise it splits the one with the greater clearance. Parts of accepted cells would be accepted
too, so a cell can find its own list from its parent alone, and all cells walk the other tree at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.passes.enclosures import CUTTING, FALSE, TRUE, Enclosure, either, enclose
from kernfold._pairwise.passes.smoothness import is_smooth
from kernfold._pairwise.problems.problem import operand
from kernfold._pairwise.problems.separation import Separation
from kernfold._pairwise.template.chebyshev import Axis, Grid
from kernfold._pairwise.template.radix_tree import CHILD, FIRST, LAST, NEXT, PARENT, count, top
from kernfold._pairwise.template.tables import Item, Table

# A cell is probed from so many distances, in units of its size: 0, then some in fine steps, then some in coarse ones.
RUNGS, _FINE_RUNGS = 40, 28
_NEAREST, _FINE_STEP, _COARSE_STEP = 0.1, 1.15, 3
# No error counts as if it concerned a smaller share of the points.
_MIN_SHARE = 1e-4
_MIN_JUMP_DISTANCE = 2
# In units of epsilon, the error that a probe shows even where interpolation has none.
_ROUNDING = 4
# Among equal clearances, the larger cell is split first.
_SIZE_WEIGHT = 1e-3
# Cells are left out where the kernel, times the greatest weight, is below this share of the error that is allowed.
_NEGLIGIBLE = 0.1


class Box(NamedTuple):
    low: Node
    high: Node

    @classmethod
    def of(cls, boxes: Table, cell: Node) -> Box:
        ends = boxes.parts(cell)
        return cls(graph.cat(ends[: len(ends) // 2]), graph.cat(ends[len(ends) // 2 :]))

    @property
    def size(self) -> Node:
        return graph.reduce("maximum", self.high - self.low)

    @property
    def middle(self) -> Node:
        return self.low / 2 + self.high / 2

    def gap(self, other: Box) -> Node:
        apart = apply("maximum", apply("maximum", self.low - other.high, other.low - self.high), 0)
        return apply("sqrt", graph.reduce("add", apart * apart))


def parameters(separation: Separation) -> list[Node]:
    """The operands that these kernels take after their other inputs, each as a table of one row."""
    nodes = graph.walk([*separation.kernels, *separation.diagonals])
    return [node for node in nodes if node.op == "operand" and not node.axes]


class _Kernel:
    """All of a sum's kernels as one vector, at points or over boxes."""

    def __init__(self, item: Item, separation: Separation, tables: Sequence[Table]) -> None:
        self._item, self._values = item, graph.cat(separation.kernels)
        self._x, self._y = separation.x, separation.y
        self.known = {node: table.row(0) for node, table in zip(parameters(separation), tables, strict=True)}
        # Intervals are taken over what depends on j.
        self._boxed_x = operand(self._x.attr.position, "j", self._x.dim, self._x.dtype)
        (self._boxed,) = graph.substitute([self._values], {self._x: self._boxed_x})

    def at(self, x: Node, y: Node) -> Node:
        return graph.substitute([self._values], {self._x: x, self._y: y, **self.known})[0]

    def _boxes(self, x: Box, y: Box) -> Mapping[Node, Enclosure]:
        return {self._boxed_x: Enclosure(*x), self._y: Enclosure(*y)}

    def is_smooth(self, x: Box, y: Box) -> Node:
        return graph.substitute([is_smooth([self._boxed], self._boxes(x, y))], self.known)[0]

    def is_below(self, x: Box, y: Box, limits: Node) -> Node:
        if not any(node.op in CUTTING and node.axes for node in graph.walk([self._values])):
            return FALSE
        (bounds,) = enclose([self._boxed], self._boxes(x, y))
        return graph.substitute([~either([bounds.unknown, ~(bounds.magnitude <= limits)])], self.known)[0]


def _root(cells: Table, boxes: Table) -> Box:
    return Box.of(boxes, cells[top(cells), CHILD])


def _ratio(rung: Node, dtype: str) -> Node:
    """A rung's distance from a cell, over the cell's size."""
    steps = graph.cast(rung, dtype)
    power = (steps - 1) * math.log(_FINE_STEP) + apply("maximum", steps - _FINE_RUNGS, 0) * math.log(_COARSE_STEP)
    return where(rung > 0, apply("exp", power) * _NEAREST, 0)


def probe(
    item: Item,
    separation: Separation,
    grid: Grid,
    is_rows: bool,
    cells: Table,
    boxes: Table,
    axes: Table,
    other_cells: Table,
    other_boxes: Table,
    typical: Table,
    *tables: Table,
) -> None:
    """For each cell and rung, a guess at what the pairs between that rung and the next add to the squared error.

    A point faces each side of the cell, and the kernel is interpolated along each axis. The error is relative to the
    kernel's size there, or to its `typical` size and the share of the points that so near a volume may hold.
    """
    *given, errors = tables
    writer, kernel, dtype = item.writer, _Kernel(item, separation, given), boxes.buffer.dtype
    cell, rung, axis_numbers = item.at // RUNGS, item.at % RUNGS, graph.iota(grid.dim)
    box, root, other = Box.of(boxes, cell), _root(cells, boxes), _root(other_cells, other_boxes)
    extent = Box(apply("minimum", root.low, other.low), apply("maximum", root.high, other.high)).size
    distance, worst = _ratio(rung, dtype) * box.size, item.variable(graph.const(0, dtype))
    volume, further = (graph.whole_power(1 + 2 * _ratio(each, dtype), grid.dim) for each in (rung, rung + 1))
    held_points, all_points = (graph.cast(count(cells, each), dtype) for each in (cell, cells[top(cells), CHILD]))
    share = apply("maximum", further * held_points / all_points, _MIN_SHARE)
    with writer.count(2 * grid.dim) as face:
        beyond = where((face % 2).eq(0), box.low - distance, box.high + distance)
        point = graph.cat(item.scalars(where(axis_numbers.eq(face // 2), beyond, box.middle)))
        sides = (box, Box(point, point))[:: 1 if is_rows else -1]
        matters = (distance <= 2 * extent) & (count(cells, cell) > 0)
        (is_used,) = item.scalars(matters & kernel.is_smooth(*sides))
        # The traversal keeps clear of a jump by itself. But one that is near would hide the kernel from every probe.
        (is_hidden,) = item.scalars(matters & ~is_used & (distance < _MIN_JUMP_DISTANCE * box.size))
        worst.set(where(is_hidden, math.inf, worst.get()))
        with writer.when(is_used), writer.count(grid.dim) as axis:
            line = Axis.of(grid, axes, cell, axis)

            def value(place: Node) -> Node:
                moved = where(axis_numbers.eq(axis), place, where(rung.eq(0), point, box.middle))
                return kernel.at(*(moved, point)[:: 1 if is_rows else -1])

            # The error peaks at the ends, and between two nodes.
            between = line.entry(grid.order // 2 - 1) / 2 + line.entry(grid.order // 2) / 2
            places = boxes[cell, axis], boxes[cell, axis + grid.dim], between
            misses = [[item.variable(each) for each in item.scalars(value(place))] for place in places]
            sizes = [item.variable(each) for each in typical.parts(0)]
            with writer.count(grid.order) as k:
                at_node = item.scalars(value(line.entry(k)))
                for place, own in zip(places, misses, strict=True):
                    for miss, each in zip(own, at_node, strict=True):
                        miss.set(miss.get() - line.basis(k, place) * each)
                for size, each in zip(sizes, at_node, strict=True):
                    size.set(apply("maximum", size.get(), apply("abs", each)))
            held = found = worst.get()
            rounding = _ROUNDING * float(np.finfo(dtype).eps)
            for own in misses:
                for miss, size, usual in zip(own, sizes, typical.parts(0), strict=True):
                    error = apply("maximum", apply("abs", miss.get()) - size.get() * rounding, 0)
                    weighed = apply("minimum", error / size.get(), error / usual * apply("sqrt", share))
                    found = apply("maximum", found, where(error.eq(0), 0, weighed))
            worst.set(where(is_used, found, held))
    errors.put(cell, graph.whole_power(worst.get(), 2) * (1 - volume / further), item.exists, rung)


def measure(
    item: Item, cells: Table, boxes: Table, errors: Table, allowed: Table, clearances: Table, own: Table
) -> None:
    """A cell's `own` clearance is the least distance beyond which its errors add up to no more than is `allowed`."""
    passed, total = item.variable(RUNGS), item.variable(graph.const(0, errors.buffer.dtype))
    with item.writer.count(RUNGS) as turn:
        total.set(reached := total.get() + errors[item.at, RUNGS - 1 - turn])
        passed.set(passed.get() - graph.cast(reached <= allowed[0, 0] * allowed[0, 0], "int32"))
    own.put(item.at, _ratio(passed.get(), own.buffer.dtype) * Box.of(boxes, item.at).size, item.exists)


def inherit(
    item: Item, cells: Table, boxes: Table, errors: Table, allowed: Table, clearances: Table, own: Table
) -> None:
    """No cell needs more clearance than its ancestors. Beside each is its priority in being split."""
    cell, end = item.at, top(cells)
    least = item.variable(own[cell, 0])
    with item.walk(cells[cell, PARENT], end, cells) as (ancestor, walks, cursor):
        least.set(where(walks, apply("minimum", held := least.get(), own[ancestor, 0]), held))
        cursor.set(cells[ancestor, PARENT])
    clearance = where(cell < end, least.get(), 0)
    priority = where(
        cell < end,
        clearance + Box.of(boxes, cell).size * _SIZE_WEIGHT,
        where(cell.eq(end), math.inf, graph.const(-1, clearance.dtype)),
    )
    clearances.put(cell, graph.cat([clearance, priority]), item.exists)


def diagonal(item: Item, separation: Separation, x: Table, y: Table, *tables: Table) -> None:
    """For each row, a little more than the distance to the columns that the formula tells by their index."""
    *given, distances = tables
    known, found = _Kernel(item, separation, given).known, []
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
    targets, sources, (typical, allowed, nearest, evenness), given = (
        tables[:3],
        tables[3:6],
        tables[6:10],
        tables[10:-2],
    )
    kernel, cells, cell = _Kernel(item, separation, given), sources[0], item.at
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
