"""Recognizing a search: a selection that ranks the pairs by a distance, a dot product or a cosine of wide points.

    term[i, j] = g(i, key[i, j]) where keep[i, j],   with g monotonic in the key
    key[i, j] = |x[i] - y[j]|²,   or   s[i] · a[j] · (x[i] · y[j]),   where a[j] may depend on |y[j]|²

A matmul with a bound on its error then rules out nearly every pair, and only the others are computed as written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._core.sizes import Sizes
from kernfold._pairwise.passes.factors import Factor
from kernfold._pairwise.problems.problem import MIN_UNCAST_WIDTH, Problem

# The lists of a block's rows are in shared memory.
MAX_K = 128
# A pair that is computed as written costs as much as about so many in a matmul of float32 accuracy.
_COLUMNS_FOR_EACH = 100
_MAX_WIDTH = 8192
_MAX_OPERATIONS = 200
_MONOTONIC = ("neg", "add", "sub", "mul", "div", "sqrt", "minimum", "maximum")
_OF_A_NORM = ("add", "mul", "div", "sqrt", "maximum", "where", "ne")
# Leaves that stand for the key in `Search.outer`, and for |y[j]|² in `Search.column_factors`.
KEY, SQUARED_NORM = (graph.make("search", (), name, 1, "float32", J) for name in ("key", "squared norm"))


class Search(NamedTuple):
    x: Node
    y: Node
    keep: Node
    outer: Node  # g
    direction: Node  # the sign of the slope of g, or NaN if g may be NaN between its ends
    is_distance: bool
    row_factors: tuple[Factor, ...] = ()  # of s
    column_factors: tuple[Factor, ...] = ()  # of a


def pays(problem: Problem, sizes: Sizes) -> bool:
    """Whether the problem is a search that fills the tensor cores' tiles, and in which few pairs can be results."""
    if not (found := find(problem)):
        return False
    k, is_long = problem.folds[0].attr.slots, sizes.pairs * found.x.dim >= 2**23
    return is_long and sizes.rows * sizes.columns >= 2**11 and sizes.columns >= _COLUMNS_FOR_EACH * (k - 1)


@functools.lru_cache(maxsize=512)
def find(problem: Problem) -> Search | None:
    if len(problem.folds) != 1 or problem.ranges or problem.bvh or not problem.uncast:
        return None
    fold, term = problem.folds[0], problem.folds[0].args[0]
    if not fold.attr.selects or fold.attr.slots > MAX_K or (term.dim, term.dtype) != (1, "float32"):
        return None
    above = graph.walk(problem.results, lambda node: node.op == "part")
    if not all(node.op in ("part", "const") or graph.is_elementwise(node) for node in above):
        return None
    keep, ranked = _unmasked(term)
    key, direction = _key(ranked)
    (outer,) = graph.substitute([ranked], {key: KEY})
    found = _distance(key, keep, outer, direction) or _dot_product(key, keep, outer, direction)
    if not found or not MIN_UNCAST_WIDTH <= found.x.dim <= _MAX_WIDTH or graph.size([term], 1) > _MAX_OPERATIONS:
        return None
    # The condition is tested for every pair.
    is_cheap = all(node.dim == 1 for node in graph.walk([keep]) if node.axes and node.op != "operand")
    return found if is_cheap and _only_reduces(term, {found.x, found.y}, keep) else None


def _unmasked(term: Node) -> tuple[Node, Node]:
    """The condition under which a pair takes part, and its term there."""
    keep, sign = graph.const(True, "bool"), 1
    while True:
        if term.op == "neg":
            sign, term = -sign, term.args[0]
        elif term.op == "where" and term.args[2].equals(sign * math.inf):
            keep, term = keep & term.args[0], term.args[1]
        elif term.op == "where" and term.args[1].equals(sign * math.inf):
            keep, term = keep & ~term.args[0], term.args[2]
        else:
            return keep, term * sign


def _key(node: Node) -> tuple[Node, Node]:
    """Go down through operations that are monotonic even as rounded, to (the key, the sign of the slope)."""
    direction = graph.const(1, "float32")
    while node.op in _MONOTONIC and len(inner := [at for at, arg in enumerate(node.args) if arg.axes & J]) == 1:
        if node.op == "div" and inner == [1]:
            break
        if node.op in ("mul", "div"):
            # 0 · inf and 0 / 0 are NaN, at a key that lies between two ordinary terms.
            scale = node.args[1 - inner[0]]
            is_ordinary = apply("abs", scale) < math.inf if node.op == "mul" else scale.ne(0)
            direction = direction * where(is_ordinary, apply("sign", scale), math.nan)
        elif node.op == "neg" or (node.op == "sub" and inner == [1]):
            direction = -direction
        node = node.args[inner[0]]
    return node, direction


def _points(vectors: Sequence[Node]) -> list[Node]:
    """The rows' operand and the columns', if the vectors are just those."""
    points = sorted(vectors, key=lambda node: node.axes)
    is_pair = bool(points) and [(node.op, node.axes, node.dim) for node in points] == [
        ("operand", at, points[0].dim) for at in (I, J)
    ]
    return points if is_pair else []


def _distance(key: Node, keep: Node, outer: Node, direction: Node) -> Search | None:
    difference = key.args[0].args[0] if key.op == "reduce" and key.args[0].op == "mul" else key
    if difference.op != "sub" or key is not _squared_norm(difference) or not (points := _points(difference.args)):
        return None
    return Search(points[0], points[1], keep, outer, direction, True)


def _squared_norm(vector: Node) -> Node:
    return graph.reduce("add", vector * vector)


def _dot_product(key: Node, keep: Node, outer: Node, direction: Node) -> Search | None:
    factors: list[Factor] = []
    pending, sums = [Factor(key)], 0
    while pending and len(factors) < _MAX_OPERATIONS:
        node, divides = factor = pending.pop()
        if node.dim == 1 and node.axes != I | J:
            factors.append(factor)
        elif node.op in ("mul", "div"):
            pending += [Factor(node.args[0], divides), Factor(node.args[1], divides != (node.op == "div"))]
        elif node.op == "neg":
            pending += [Factor(node.args[0], divides), Factor(graph.const(-1, "float32"))]
        elif node.op == "sqrt" and node.dim == 1 and node.args[0].op == "mul":
            pending += [Factor(apply("sqrt", arg), divides) for arg in node.args[0].args]
        elif (node.op == "operand" or (node.op, node.attr) == ("reduce", "add")) and not divides:
            factors += [factor] * (node.op == "operand")
            pending += map(Factor, node.args)
            sums += node.op == "reduce"
        else:
            return None
    numbers = [factor for factor in factors if factor.value.dim == 1 and factor.value.axes != I | J]
    points = _points([factor.value for factor in factors if factor not in numbers])
    # A root of a dot product is NaN for half its range.
    has_root = any(node.op == "sqrt" and node.axes & J for node in graph.walk([outer]))
    if pending or sums != 1 or not points or has_root:
        return None
    norm = {_squared_norm(points[1]): SQUARED_NORM}
    by_row = tuple(factor for factor in numbers if factor.value.axes != J)
    by_column = tuple(Factor(graph.substitute([a], norm)[0], divides) for a, divides in numbers if a.axes == J)
    # The norm is known only to within rounding, so a factor must lie between its values at two ends.
    # So it may jump only at 0, and a column is wild if one of its sums may cancel.
    for node in graph.walk([factor.value for factor in by_column]):
        reads_norm = SQUARED_NORM in graph.walk(node.args)
        jumps = node.op == "ne" and not any(arg.equals(0) for arg in node.args)
        if node is points[1] or (reads_norm and (node.op not in _OF_A_NORM or jumps)):
            return None
        if reads_norm and node.op == "add":
            cancels = (node.args[0] < 0) | (node.args[1] < 0)
            by_column += (Factor(where(cancels, math.nan, graph.const(1, "float32"))),)
    return Search(points[0], points[1], keep, outer, direction, False, by_row, by_column)


def _only_reduces(term: Node, points: set[Node], keep: Node) -> bool:
    """Whether the points are read only by sums over all their components, and not by the condition."""
    derived = set(points)
    for node in graph.walk([term]):
        if derived.intersection(node.args) and (node.op, node.attr) != ("reduce", "add"):
            derived.add(node)
            if not graph.is_elementwise(node):
                return False
    return points.isdisjoint(graph.walk([keep]))
