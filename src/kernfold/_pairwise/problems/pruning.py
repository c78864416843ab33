"""Branch-and-bound pruning: skip each box of columns in a BVH whose terms cannot change a row's result.

With [low, high] the interval of F(x[i], box), a minimum or a top-k skips the box if low > its k-th least value so far,
and a sum skips it if N · max(|low|, |high|) <= |sum so far| · eps / 2. A sample of the pairs tells whether that pays.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._pairwise.passes.enclosures import CUTTING, Enclosure, box, enclose
from kernfold._pairwise.problems.folds import Softmax, Sum, parts
from kernfold._pairwise.problems.problem import BOXES, Problem, operand

# The columns in a box of each level, from the leaves up.
LEVELS = (32, 256, 2048, 16384)
MAX_COORDINATES = 8
# Each level has its own copy of the bounds, which are several times the formula's size.
_MAX_OPERATIONS = 500


class Coordinates(NamedTuple):
    """Components of an operand of the rows and of one of the columns, which the formula subtracts."""

    row: int
    row_start: int
    column: int
    column_start: int
    dim: int


@functools.lru_cache(maxsize=512)
def coordinates(problem: Problem) -> tuple[Coordinates, ...]:
    """The space in which to sort the points. It decides how much is skipped, but never what is right."""
    roots = [fold.args[0] for fold in problem.folds if fold.attr.selects or isinstance(fold.attr, Softmax)]
    roots += [node for node in problem.nodes if node.op in CUTTING and node.axes == I | J]
    found: dict[Coordinates, None] = {}
    for node in graph.walk(roots, lambda node: node.axes != I | J):
        if node.op == "sub" and node.is_float and {arg.axes for arg in node.args} == {I, J}:
            row, column = (_source(arg) for arg in sorted(node.args, key=lambda arg: arg.axes))
            if row and column and node.args[0].dim == node.args[1].dim:
                found[Coordinates(*row, *column, node.dim)] = None
    return tuple(found)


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
    if problem.ranges:
        return "it has ranges"
    if any(len(problem.operands[at].attr.axes) > 1 for at in problem.used):
        return "an operand has an entry for each pair"
    if not (dim := sum(each.dim for each in coordinates(problem))):
        return "no difference of a row's point and a column's makes its terms vanish"
    if dim > MAX_COORDINATES:
        return f"its points have {dim} coordinates, and boxes help with at most {MAX_COORDINATES}"
    if graph.size([arg for fold in problem.folds for arg in fold.args]) > _MAX_OPERATIONS:
        return f"it has more than {_MAX_OPERATIONS} operations for each pair"
    return None


@functools.lru_cache(maxsize=512)
def with_bvh(problem: Problem) -> Problem:
    """The problem on sorted columns. Its operands are those of `Bvh`, with the used ones of `problem` as the data."""
    order, homes, indices = (operand(at, axis, 1, "int32") for at, axis in enumerate("iij"))
    used = [problem.operands[at] for at in problem.used]
    data = [operand(at, node.attr.layout, node.dim, node.dtype) for at, node in enumerate(used, 3)]
    columns = [node for node in data if node.axes == J]
    boxes = [operand(at, BOXES, 2 * node.dim, node.dtype) for at, node in enumerate(columns, 3 + len(data))]
    moved = graph.substitute(problem.results, {graph.index("j"): indices, **dict(zip(used, data, strict=True))})

    def in_any_order(node: Node) -> Node:
        if node.op == "fold" and node.attr.selects:
            return graph.make("fold", node.args, dataclasses.replace(node.attr, ascending=False), 0, "bool", I)
        return node

    return Problem((order, homes, indices, *data, *boxes), tuple(graph.rewrite(moved, in_any_order)))


def matters(states: Mapping[Node, Sequence[Node]], boxes: Mapping[Node, Enclosure], columns: Node) -> Node:
    """False only if each fold, being in its state, can do without a box of its `columns` columns."""
    bounds = iter(enclose([arg for fold in states for arg in fold.args], boxes))
    tests = (fold.attr.may_need(state, [next(bounds) for _ in fold.args], columns) for fold, state in states.items())
    return functools.reduce(operator.or_, tests)


class CostModel(NamedTuple):
    # The folds' states, from the operands of the problem.
    states: Problem
    # For each row, how many columns matter if each stands for a box. After the problem's operands come the states,
    # the true number of columns, and for each of `coordinates` half the side of a box.
    needed: Problem


@functools.lru_cache(maxsize=512)
def cost_model(problem: Problem) -> CostModel:
    operands = list(problem.operands)

    def added(layout: str, dim: int, dtype: str) -> Node:
        operands.append(operand(len(operands), layout, dim, dtype))
        return operands[-1]

    states = {fold: [added("i", part.dim, part.dtype) for part in parts(fold)] for fold in problem.folds}
    columns = added("", 1, "int32")
    reaches = {operands[each.column]: added("", 1, operands[each.column].dtype) for each in coordinates(problem)}
    boxes = {node: box(node, node) for node in problem.operands if node.axes == J}
    boxes |= {node: box(node - reach, node + reach) for node, reach in reaches.items()}
    count = Sum()(graph.cast(matters(states, boxes, columns), "int32"))
    return CostModel(
        problem.with_results([part for fold in problem.folds for part in parts(fold)]),
        Problem(tuple(operands), tuple(count)),
    )
