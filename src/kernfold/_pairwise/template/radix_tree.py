"""The kernels that build an adaptive binary tree over points sorted by their keys, with no pass for each level.

As in Karras's radix tree, a cell is the points whose keys share a prefix, and it splits where the next bit changes. It
is a leaf once it has few points. The tables have room for L leaves:

    2 l        leaf l
    2 l - 1    the cell that splits between the leaves l - 1 and l
    2 L - 1    the parent of the root, where every walk ends
    2 L + l    the points of leaf l, as its only child. They stand for themselves, and are never interpolated

Cells that do not exist are empty.
"""

from __future__ import annotations

import math

from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.problems.pruning import LEVELS
from kernfold._pairwise.template.tables import Item, Table

# The columns of the table of cells: its points, its relatives, and where a walk goes on after its descendants.
FIRST, LAST, PARENT, CHILD, NEXT, _SECOND_CHILD = range(CELL_WIDTH := 6)


def top(cells: Table) -> Node:
    """The parent of the root."""
    return cells.length // 3 * 2 - 1


def count(cells: Table, cell: Node) -> Node:
    return cells[cell, LAST] - cells[cell, FIRST]


def gather(item: Item, order: Table, *tables: Table) -> None:
    """The second half of the tables get the rows of the first half in this order."""
    for source, target in zip(tables, tables[len(tables) // 2 :], strict=False):
        target.put(item.at, source.row(graph.cast(order[item.at, 0], "int32")), item.exists)


def scatter(item: Item, order: Table, *tables: Table) -> None:
    """The inverse of `gather`."""
    for source, target in zip(tables, tables[len(tables) // 2 :], strict=False):
        target.put(order[item.at, 0], source.row(item.at), item.exists)


def splits(item: Item, order: Table, keys: Table, tree: Table) -> None:
    """For each sorted point, its own index, and the first and last point of the cell that splits just before it."""
    at, key = item.at, keys[item.at, 0]
    change = apply("bitwise_xor", key, keys[at - 1, 0])

    def shares_prefix(other: Node) -> Node:
        differs = apply("bitwise_xor", key, keys[other, 0])
        has_higher_bit = (change < differs) & (change < apply("bitwise_xor", change, differs))
        return (other >= 0) & (other < keys.length) & ~has_higher_bit

    low, high = item.variable(at), item.variable(at)
    with item.writer.count(steps := item.number("steps")) as turn:
        step = apply("shift_left", int32(1), steps - 1 - turn)
        for end, move in ((low, -step), (high, step)):
            end.set(where(shares_prefix((reached := end.get()) + move), reached + move, reached))
    # Equal keys go on with the bits of their positions.
    reach = where(change.eq(0), apply("bitwise_and", at, -at), keys.length)
    first, last = at - apply("minimum", at - low.get(), reach), at + apply("minimum", high.get() + 1 - at, reach)
    tree.put(
        at, graph.cat([graph.cast(order[at, 0], "int32"), where(at > 0, graph.cat([first, last]), 0)]), item.exists
    )


def clear(item: Item, extents: Table, leaves: Table, cells: Table) -> None:
    end = top(cells)
    cells.put(item.at, graph.cat([int32(0), int32(0), end, end, end, end]), item.exists)


def bound(item: Item, extents: Table, leaves: Table, cells: Table) -> None:
    """Give each cell its points. `leaves` has the leaf of each point."""
    at, leaf = item.at, leaves[item.at, 0]
    starts = item.exists & (at.eq(0) | leaf.ne(leaves[at - 1, 0]))
    ends = item.exists & (at.eq(leaves.length - 1) | leaf.ne(leaves[at + 1, 0]))
    for cell in (2 * leaf, top(cells) + 1 + leaf):
        cells.put(cell, at, starts, FIRST)
        cells.put(cell, at + 1, ends, LAST)
    cells.put(2 * leaf - 1, extents.row(at), starts & (at > 0))


def _split_at(leaves: Table, cells: Table, point: Node) -> Node:
    return where((point > 0) & (point < leaves.length), 2 * leaves[point, 0] - 1, top(cells))


def link(item: Item, extents: Table, leaves: Table, cells: Table) -> None:
    """A cell's parent splits at one of its two ends."""
    cell, end = item.at, top(cells)
    first, last = cells[cell, FIRST], cells[cell, LAST]
    exists = item.exists & (first < last)
    before, after = _split_at(leaves, cells, first), _split_at(leaves, cells, last)
    is_first_child = first.eq(0) & after.eq(end) | after.ne(end) & cells[after, FIRST].eq(first)
    parent = where(cell > end, 2 * (cell - end - 1), where(is_first_child, after, before))
    cells.put(cell, parent, exists, PARENT)
    cells.put(parent, cell, exists, where(is_first_child | (cell > end), int32(CHILD), _SECOND_CHILD))


def thread(item: Item, extents: Table, leaves: Table, cells: Table) -> None:
    after = _split_at(leaves, cells, cells[item.at, LAST])
    cells.put(item.at, cells[after, _SECOND_CHILD], item.exists, NEXT)


def enclose(item: Item, margin: tuple[float, float], cells: Table, points: Table, runs: Table, boxes: Table) -> None:
    """Each cell's box, from the boxes round runs of points that `bvh.boxes` gives.

    It grows by a relative and an absolute `margin`, so that its interpolation nodes differ. A flat one stays flat.
    """
    dim, dtype, last = points.width, points.buffer.dtype, cells[item.at, LAST]
    ends = [item.variable(graph.const(sign * math.inf, dtype)) for sign in (1, -1) for _ in range(dim)]
    with item.walk(cells[item.at, FIRST], last, points) as (at, walks, cursor):
        step, run, start = int32(1), int32(0), int32(0)
        for length in LEVELS:
            fits = (at % length).eq(0) & (length <= last - at)
            step, run = where(fits, length, step), where(fits, start + at // length, run)
            start = start + (points.length - 1) // length + 1
        for column, end in enumerate(ends):
            held, new = end.get(), where(step > 1, runs[run, column], points[at, column % dim])
            end.set(where(walks, apply("minimum" if column < dim else "maximum", held, new), held))
        cursor.set(at + step)
    low, high = (graph.cat([where(last > 0, end.get(), 0) for end in own]) for own in (ends[:dim], ends[dim:]))
    grown = apply("maximum", apply("abs", low), apply("abs", high)) * margin[0] + margin[1]
    grown = where(low < high, grown, 0)
    boxes.put(item.at, graph.cat([low - grown, high + grown]), item.exists)
