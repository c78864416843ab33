"""The kernels that measure each cell's clearance: the distance from which interpolating on it is accurate enough.

They probe the formula, so it is 0 for a wide Gaussian, about a cell's size for 1 / r, and unbounded for many waves in
one cell. A clearance decides only how soon the check passes, and never what is right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.problems.separation import Separation
from kernfold._pairwise.template.chebyshev import Axis, Grid
from kernfold._pairwise.template.pair_kernel import Box, PairKernel
from kernfold._pairwise.template.radix_tree import CHILD, PARENT, count, top
from kernfold._pairwise.template.tables import Item, Table

# A cell is probed from so many distances, in units of its size: 0, then some in fine steps, then some in coarse ones.
RUNGS, _FINE_RUNGS = 40, 28
_NEAREST, _FINE_STEP, _COARSE_STEP = 0.1, 1.15, 3
# No error counts as if it concerned a smaller share of the points.
_MIN_SHARE = 1e-4
# Within so many of a cell's sizes, a jump or a pole would hide the kernel from every probe.
_MIN_JUMP_DISTANCE = 2
# In units of epsilon, the error that a probe shows even where interpolation has none.
_ROUNDING = 4
# Among equal clearances, the larger cell is split first.
_SIZE_WEIGHT = 1e-3


def _root(cells: Table, boxes: Table) -> Box:
    return Box.of(boxes, cells[top(cells), CHILD])


def _ratio(rung: Node, dtype: str) -> Node:
    """A rung's distance from a cell, over the cell's size."""
    steps = graph.cast(rung, dtype)
    power = (steps - 1) * math.log(_FINE_STEP) + apply("maximum", steps - _FINE_RUNGS, 0) * math.log(_COARSE_STEP)
    return where(rung > 0, apply("exp", power) * _NEAREST, 0)


def _greatest_error(
    item: Item, line: Axis, ends: Sequence[Node], value: Callable[[Node], Node], typical: Sequence[Node], share: Node
) -> Node:
    """Interpolate each component of `value` along a line.

    An error is relative to the component's size there, or to its `typical` size and the `share` of the points.
    """
    # The error peaks at the ends, and between two nodes.
    places = *ends, line.entry(line.order // 2 - 1) / 2 + line.entry(line.order // 2) / 2
    misses = [[item.variable(each) for each in item.scalars(value(place))] for place in places]
    sizes = [item.variable(each) for each in typical]
    with item.writer.count(line.order) as k:
        at_node = item.scalars(value(line.entry(k)))
        for place, own in zip(places, misses, strict=True):
            for miss, each in zip(own, at_node, strict=True):
                miss.set(miss.get() - line.basis(k, place) * each)
        for size, each in zip(sizes, at_node, strict=True):
            size.set(apply("maximum", size.get(), apply("abs", each)))
    found, rounding = graph.const(0, share.dtype), _ROUNDING * float(np.finfo(share.dtype).eps)
    for own in misses:
        for miss, greatest, usual in zip(own, (each.get() for each in sizes), typical, strict=True):
            error = apply("maximum", apply("abs", miss.get()) - greatest * rounding, 0)
            weighed = apply("minimum", error / greatest, error / usual * apply("sqrt", share))
            found = apply("maximum", found, where(error.eq(0), 0, weighed))
    return found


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

    A point faces each side of the cell, and the kernel is interpolated along each axis. The last table is the result,
    and those before it are the parameters. The cell's own density says what share of the points may be so near.
    """
    *given, errors = tables
    writer, kernel, dtype = item.writer, PairKernel(separation, given), boxes.buffer.dtype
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
        # The traversal keeps clear of a jump by itself, so a distant one is no reason for a greater clearance.
        (is_hidden,) = item.scalars(matters & ~is_used & (distance < _MIN_JUMP_DISTANCE * box.size))
        worst.set(where(is_hidden, math.inf, worst.get()))
        with writer.when(is_used), writer.count(grid.dim) as axis:

            def value(place: Node) -> Node:
                moved = where(axis_numbers.eq(axis), place, where(rung.eq(0), point, box.middle))
                return kernel.at(*(moved, point)[:: 1 if is_rows else -1])

            ends = boxes[cell, axis], boxes[cell, axis + grid.dim]
            found = _greatest_error(item, Axis.of(grid, axes, cell, axis), ends, value, typical.parts(0), share)
            held = worst.get()
            worst.set(where(is_used, apply("maximum", held, found), held))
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
