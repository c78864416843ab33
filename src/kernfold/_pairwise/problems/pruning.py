"""Branch-and-bound pruning: skip each box of columns in a BVH whose terms cannot change a row's result.

With [low, high] the interval of F(x[i], box), a minimum or a top-k skips the box if low > its k-th least value so far,
and a sum skips it if N · max(|low|, |high|) <= |sum so far| · eps / 2. A sample of the pairs tells whether that pays.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.passes.enclosures import CUTTING, Enclosure, box
from kernfold._pairwise.passes.piecewise import enclose_piecewise, without_jumps
from kernfold._pairwise.problems.folds import Softmax, Sum, parts
from kernfold._pairwise.problems.problem import BOXES, KEPT, NUMBERS, Problem, operand

# The columns in a box of each level, from the leaves up.
LEVELS = (32, 256, 2048, 16384)
MAX_COORDINATES = 8
# Fewer columns are not pruned unasked.
MIN_COLUMNS = 4096
# Each level has its own copy of the bounds, which are several times the formula's size.
_MAX_OPERATIONS = 500
_MAX_COUNTED = 4096
# A pruned kernel is slower for each pair that it computes, and a row also computes what its neighbours need.
MAX_SHARE = 0.3
# What distances are made of, in an open box or a periodic one. Their bounds are tight.
_METRIC = graph.COMPARISONS | {
    *("add", "sub", "mul", "div", "neg", "abs", "sqrt", "minimum", "maximum", "floor", "ceil", "sign", "modulo"),
    *("nearest", "where", "and", "or", "not", "cast", "reduce", "slice", "cat", "broadcast"),
}


class Axis(NamedTuple):
    """A component of an operand of the rows and one of an operand of the columns, which the formula subtracts."""

    row: int
    row_component: int
    column: int
    column_component: int


def _is_difference(node: Node) -> bool:
    return node.op == "sub" and node.is_float and {arg.axes for arg in node.args} == {I, J}


@functools.lru_cache(maxsize=512)
def coordinates(problem: Problem) -> tuple[Axis, ...]:
    """The space in which to sort the points. It decides how much is skipped, but never what is right."""
    roots = [fold.args[0] for fold in problem.folds if fold.attr.selects or isinstance(fold.attr, Softmax)]
    roots += [node for node in problem.nodes if node.op in CUTTING and node.axes == I | J]
    found: dict[tuple[int, int], Axis] = {}
    for node in filter(_is_difference, graph.walk(roots, lambda node: node.axes != I | J)):
        row, column = (_source(arg) for arg in sorted(node.args, key=lambda arg: arg.axes))
        if row and column and node.args[0].dim == node.args[1].dim:
            for at in range(min(node.dim, _MAX_COUNTED)):
                axis = Axis(row[0], row[1] + at, column[0], column[1] + at)
                found.setdefault(axis[2:], axis)
    return tuple(found[key] for key in sorted(found))


def _source(side: Node) -> tuple[int, int] | None:
    """The operand, and the first of its components, from which one side of a difference is computed."""

    def is_leaf(node: Node) -> bool:
        return not node.axes or (node.args[0] if node.op == "slice" else node).op == "operand"

    for leaf in graph.frontier([side], is_leaf):
        if leaf.axes and leaf.is_float and leaf.dim == side.dim:
            return (leaf.args[0].attr.position, leaf.attr) if leaf.op == "slice" else (leaf.attr.position, 0)
    return None


def why_not(problem: Problem) -> str | None:
    if not problem.folds:
        return "it reduces nothing"
    if any(problem.operands[at].axes == I | J for at in problem.used):
        return "an operand has an entry for each pair"
    if not (dim := len(coordinates(problem))):
        return "no difference of a row's point and a column's makes its terms vanish"
    if dim > MAX_COORDINATES:
        return f"its points have {dim} coordinates, and boxes help with at most {MAX_COORDINATES}"
    if graph.size([arg for fold in problem.folds for arg in fold.args]) > _MAX_OPERATIONS:
        return f"it has more than {_MAX_OPERATIONS} operations for each pair"
    return None


@functools.lru_cache(maxsize=512)
def search_columns(problem: Problem) -> float:
    """If the problem only looks for neighbours, the number of columns from which pruning pays without a sample."""
    if problem.ranges or not all(fold.attr.selects for fold in problem.folds):
        return math.inf
    space = coordinates(problem)
    points = {problem.operands[axis.column] for axis in space}
    for node in graph.walk([fold.args[0] for fold in problem.folds], lambda node: not node.axes & J):
        reads_other_data = node.op == "operand" and node.axes & J and node not in points
        reads_a_point = any(arg.axes == J and arg.is_float for arg in node.args) and not _is_difference(node)
        if reads_other_data or (node.axes == I | J and (reads_a_point or node.op not in _METRIC)):
            return math.inf
    # Along each axis, a warp's rows need their own leaf, one beside it, and those that their neighbours reach.
    leaves = 2 + 2 * (max(fold.attr.slots for fold in problem.folds) / LEVELS[0]) ** (1 / len(space))
    return float(LEVELS[0] * leaves ** len(space) / MAX_SHARE)


def box_counts(columns: int) -> list[int]:
    return [ceil_div(columns, length) for length in LEVELS]


class KeptBvh(NamedTuple):
    """The BVH of a `PointIndex`: its arrays, or their positions among a problem's operands."""

    indices: Any  # (..., N, 1): the own j of each sorted point
    points: Any  # (..., N, D), sorted
    frame: Any  # (..., 2 D + 1): what turns a point into a key
    firsts: Any  # (..., R, 2): the first key of each leaf
    boxes: Any  # (..., R, 2 D)

    @staticmethod
    def slots(position: int, axis: str, dim: int) -> list[tuple[str, int, str]]:
        """The layout, width and kind of each as an operand. The last layout says where the points themselves are."""
        tables = [(KEPT, 2, "int32"), (f"{KEPT}{position}", 2 * dim, "float")]
        return [(axis, 1, "int32"), (axis, dim, "float"), ("", 2 * dim + 1, "float"), *tables]


@functools.lru_cache(maxsize=512)
def kept_bvh(problem: Problem) -> KeptBvh | None:
    """Where the operands have a BVH over just the problem's coordinates."""
    tables = [node.attr for node in problem.operands if node.attr.axes == KEPT]
    if not tables or problem.ranges:
        return None
    last, points = tables[-1].position, problem.operands[int(tables[-1].layout.removeprefix(KEPT))]
    if [axis[2:] for axis in coordinates(problem)] != [(points.attr.position, at) for at in range(points.dim)]:
        return None
    return KeptBvh(*range(last + 1 - len(KeptBvh._fields), last + 1))


def data(problem: Problem) -> list[Node]:
    """The operands that pruning keeps."""
    return [*(problem.operands[at] for at in problem.used), *problem.ranges]


@functools.lru_cache(maxsize=512)
def with_bvh(problem: Problem) -> Problem:
    """The problem on sorted columns. Its operands are those of `Bvh`."""
    order, homes, indices = (operand(at, axis, 1, "int32") for at, axis in enumerate("iij"))
    placed = {node: operand(at, node.attr.layout, node.dim, node.dtype) for at, node in enumerate(data(problem), 3)}
    columns = [node for node in placed if node.axes == J]
    boxes = [operand(at, BOXES, 2 * node.dim, node.dtype) for at, node in enumerate(columns, 3 + len(placed))]
    moved = graph.substitute(problem.results, {graph.index("j"): indices, **placed})

    def in_any_order(node: Node) -> Node:
        if node.op == "fold" and node.attr.selects:
            return graph.make("fold", node.args, dataclasses.replace(node.attr, ascending=False), 0, "bool", I)
        return node

    return Problem((order, homes, indices, *placed.values(), *boxes), tuple(graph.rewrite(moved, in_any_order)))


def matters(
    states: Mapping[Node, Sequence[Node]], boxes: Mapping[Node, Enclosure], columns: Node, steady: Mapping[Node, Node]
) -> Node:
    """False only if each fold, being in its state, can do without a box of its `columns` columns.

    `steady` has the constants of the jumps that are known to lie outside the box.
    """
    bounds = iter(enclose_piecewise(without_jumps([arg for fold in states for arg in fold.args], steady), boxes))
    tests = (fold.attr.may_need(state, [next(bounds) for _ in fold.args], columns) for fold, state in states.items())
    return functools.reduce(operator.or_, tests)


class CostModel(NamedTuple):
    """Two passes over a sample. After the problem's operands come two numbers: the columns for which a sampled one
    stands, and a sampled row's share of the cost of sorting, in columns."""

    # The folds' states, each row's columns, and half the side of a leaf's box in each operand that has coordinates.
    states: Problem
    # For each row, the columns that pruning would save, less its cost. The results of `states` are its last operands.
    gain: Problem


@functools.lru_cache(maxsize=512)
def cost_model(problem: Problem) -> CostModel:
    space, given = coordinates(problem), problem.operands
    dtype = given[space[0].column].dtype
    numbers = operand(len(given), NUMBERS, 2, dtype)
    step, sorting = (graph.take(numbers, at, 1) for at in range(2))
    columns = step * Sum()(graph.const(1, dtype))[0]
    reaches = {}
    for position in dict.fromkeys(axis.column for axis in space):
        own = [axis for axis in space if axis.column == position]
        x, y = (graph.cat([graph.take(given[each[at]], each[at + 1], 1) for each in own]) for at in (0, 2))
        # No outlier sways the geometric mean of the gaps. In a unit cube it is exp(-1.5).
        logs = apply("log", apply("abs", x - y))
        counts = apply("abs", logs) < math.inf
        total, count = (Sum()(graph.reduce("add", where(counts, each, 0)))[0] for each in (logs, graph.const(1, dtype)))
        shrink = apply("log", LEVELS[0] / columns) / len(space)
        reaches[given[position]] = where(count > 0, apply("exp", total / count + 1.5 + shrink), 0)

    results = [*(part for fold in problem.folds for part in parts(fold)), columns, *reaches.values()]
    found = [operand(at, "i", node.dim, node.dtype) for at, node in enumerate(results, len(given) + 1)]
    read = dict(zip(results, found, strict=True))
    states = {fold: [read[part] for part in parts(fold)] for fold in problem.folds}
    boxes = {node: box(node, node) for node in given if node.axes == J}
    boxes |= {node: box(node - read[reach], node + read[reach]) for node, reach in reaches.items()}
    (needed,) = Sum()(graph.cast(matters(states, boxes, graph.cast(read[columns], "int32"), {}), dtype))
    gain = MAX_SHARE * read[columns] - step * needed - sorting
    return CostModel(Problem((*given, numbers), tuple(results)), Problem((*given, numbers, *found), (gain,)))
