"""The kernels that interpolate on a tensor grid of Chebyshev nodes in each cell of a tree: the black-box FMM.

    K(x, y) ≈ Σ_m Σ_n S_m(x) · K(x_m, y_n) · S_n(y)          S are the Lagrange polynomials of the nodes

    P2M, M2M    W_n = Σ_j S_n(y[j]) · weight[j]               from a leaf's points, or from smaller cells' nodes
    M2L         F_m = Σ_n K(x_m, y_n) · W_n                   an ordinary reduction with ranges, and not here
    L2P         far[i] = Σ S_m(x[i]) · F_m                    over all the cells that hold row i

The polynomials are those of the nodes as they were rounded, so small cells far from the origin lose no accuracy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.template.radix_tree import CHILD, FIRST, LAST, NEXT, PARENT, count, top
from kernfold._pairwise.template.tables import Index, Item, Table, Variable

# A lane takes so many components of the weights or of the field.
_GROUP = 4


class Grid(NamedTuple):
    order: int  # the nodes along each axis
    dim: int
    stride: int  # the rows that a cell's nodes take in a table. Those past the last node repeat it

    @property
    def nodes(self) -> int:
        return self.order**self.dim

    @property
    def width(self) -> int:
        """Of the table of axes. Each has its nodes, their barycentric weights, and a factor and a term for gaps."""
        return self.dim * (2 * self.order + 2)

    def digits(self, slot: Node) -> list[Node]:
        node = apply("minimum", slot, self.nodes - 1)
        return [node // self.order ** (self.dim - 1 - axis) % self.order for axis in range(self.dim)]


def groups(width: int) -> int:
    return ceil_div(width, _GROUP)


class Axis(NamedTuple):
    """The nodes of a cell along one axis."""

    order: int
    entry: Callable[[Index], Node]

    @classmethod
    def of(cls, grid: Grid, axes: Table, cell: Node, axis: Index) -> Axis:
        return cls(grid.order, lambda at: axes[cell, at + axis * (grid.width // grid.dim)])

    def basis(self, k: Index, point: Node) -> Node:
        """The Lagrange polynomial that is 1 at node k."""
        others = (m + (graph.cast(k <= m, "int32") if isinstance(k, Node) else k <= m) for m in range(self.order - 1))
        scale, shift = self.entry(2 * self.order), self.entry(2 * self.order + 1)
        gaps = (apply("fma", point - self.entry(m), scale, shift) for m in others)
        return math.prod(gaps, start=self.entry(self.order + k))


def place_nodes(item: Item, grid: Grid, boxes: Table, axes: Table, _: Table) -> None:
    for axis in range(grid.dim):
        low, high = boxes[item.at, axis], boxes[item.at, grid.dim + axis]
        half = high / 2 - low / 2
        middle = low + half
        nodes = [middle - half * math.cos(math.pi * (k + 0.5) / grid.order) for k in range(grid.order)]
        # If a cell is flat along the axis, its nodes coincide and the first polynomial is 1, so nothing is rounded.
        scale, is_flat = 2 / half, high.eq(low)
        gaps = (math.prod((own - other) * scale for other in nodes if other is not own) for own in nodes)
        weights = [where(is_flat, float(k == 0), 1 / product) for k, product in enumerate(gaps)]
        entries = [*nodes, *weights, where(is_flat, 0, scale), graph.cast(is_flat, scale.dtype)]
        axes.put(item.at, graph.cat(entries), item.exists, axis * len(entries))


def list_nodes(item: Item, grid: Grid, _: Table, axes: Table, nodes: Table) -> None:
    cell, digits = item.at // grid.stride, grid.digits(item.at % grid.stride)
    nodes.put(item.at, graph.cat([Axis.of(grid, axes, cell, a).entry(k) for a, k in enumerate(digits)]), item.exists)


class _Sums:
    """A lane's sums, for one group of a table's components. The last group may overlap the one before it."""

    def __init__(self, item: Item, table: Table, group: Node) -> None:
        size = min(table.width, _GROUP)
        self._first = apply("minimum", group * size, table.width - size) if table.width > size else int32(0)
        self._own = group * size
        self._sums: list[Variable] = [item.variable(graph.const(0, table.buffer.dtype)) for _ in range(size)]

    def add(self, term: Callable[[Node], Node], only: Node | None = None) -> None:
        """`term` takes a component."""
        for at, each in enumerate(self._sums):
            value = term(self._first + at)
            each.set(each.get() + (value if only is None else where(only, value, 0)))

    def store(self, table: Table, row: Node, only: Node) -> None:
        for at, each in enumerate(self._sums):
            table.put(row, each.get(), only & (self._first + at >= self._own), self._first + at)


def _contract(
    item: Item, grid: Grid, sums: _Sums, values: Table, cell: Node, factor: Callable[[int, Index], Node], only: Node
) -> None:
    """Add the values at a cell's nodes, each times `factor(axis, k)` for its place k along each axis."""
    inner = [[item.writer.let(factor(axis, k)) for k in range(grid.order)] for axis in range(1, grid.dim)]

    def across(column: Node, factors: Sequence[Sequence[Node]]) -> Node:
        if not factors:
            return values[cell * grid.stride, column]
        step = grid.order ** (len(factors) - 1) * values.width
        products = [(own, across(column + k * step, factors[1:])) for k, own in enumerate(factors[0])]
        return _dot(products)

    with item.writer.count(grid.order) as k:
        outer, start = factor(0, k), k * (grid.nodes // grid.order * values.width)
        sums.add(lambda component: outer * across(start + component, inner), only)


def _dot(products: Sequence[tuple[Node, Node]]) -> Node:
    result = products[0][0] * products[0][1]
    for a, b in products[1:]:
        result = apply("fma", a, b, result)
    return result


def _own_node(item: Item, grid: Grid, axes: Table, moments: Table) -> tuple[Node, Node, _Sums, Callable[..., Node]]:
    """For a lane that has one node: its cell, its row, its sums, and its polynomial along an axis."""
    count_of_groups, slot = groups(moments.width), item.at % grid.stride
    cell, digits = item.group(grid.stride) // count_of_groups, grid.digits(slot)
    sums = _Sums(item, moments, item.group(grid.stride) % count_of_groups)
    return cell, cell * grid.stride + slot, sums, lambda a, y: Axis.of(grid, axes, cell, a).basis(digits[a], y)


def p2m(item: Item, grid: Grid, cells: Table, axes: Table, points: Table, weights: Table, moments: Table) -> None:
    cell, row, sums, basis = _own_node(item, grid, axes, moments)
    with item.writer.loop(cells[cell, FIRST], where((cell % 2).eq(0), cells[cell, LAST], 0), int32(1)) as j:
        polynomial = math.prod(itertools.starmap(basis, enumerate(points.parts(j))))
        sums.add(lambda component: polynomial * weights[j, component])
    sums.store(moments, row, item.exists)


def m2m(item: Item, grid: Grid, cells: Table, axes: Table, known: Table, moments: Table) -> None:
    """The `known` moments are those of the leaves, and of the cells of up to `below` points. Extend them to `above`."""
    cell, row, sums, basis = _own_node(item, grid, axes, moments)

    def is_known(other: Node) -> Node:
        return (other % 2).eq(0) | (count(cells, other) <= item.number("below"))

    end = cells[cell, NEXT]
    is_due = ~is_known(cell) & (count(cells, cell) <= item.number("above"))
    sums.add(lambda component: known[row, component])
    with item.walk(where(is_due, cells[cell, CHILD], end), end, cells) as (part, walks, cursor):
        with item.when(takes := walks & is_known(part), part) as own:
            _contract(item, grid, sums, known, own, lambda a, k: basis(a, Axis.of(grid, axes, own, a).entry(k)), takes)
        cursor.set(where(takes, cells[part, NEXT], cells[part, CHILD]))
    sums.store(moments, row, item.exists)


def l2p(
    item: Item,
    grid: Grid,
    cells: Table,
    axes: Table,
    spans: Table,
    leaves: Table,
    points: Table,
    at_nodes: Table,
    at_points: Table,
    field: Table,
) -> None:
    """Add to the field that has reached the points themselves that of each cell which has `spans`."""
    row = item.at % points.length
    sums, point = _Sums(item, field, item.at // points.length), points.parts(row)
    sums.add(lambda component: at_points[row, component])
    with item.walk(2 * leaves[row, 0], top(cells), cells) as (cell, walks, cursor):
        cursor.set(cells[cell, PARENT])
        with item.when(takes := walks & (spans[cell, 0] < spans[cell, 1]), cell) as own:
            lines = [Axis.of(grid, axes, own, axis) for axis in range(grid.dim)]
            _contract(item, grid, sums, at_nodes, own, lambda axis, k: lines[axis].basis(k, point[axis]), takes)
    sums.store(field, row, item.exists)
