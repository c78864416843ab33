"""The part of a mask that a kernel can turn into a range of keys by itself: causality, a window and lengths."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, Shape
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply

# The coefficients of i and j in a linear function of them.
Slopes = tuple[int, int]


class Band(NamedTuple):
    """A mask keeps no pair outside i - left ≤ j ≤ i + right, first_query ≤ i ≤ last_query and first_key ≤ j ≤ last_key.

    These are expressions of the batch item. `is_exact` says whether the mask keeps every pair inside.
    """

    left: Node
    right: Node
    first_query: Node
    last_query: Node
    first_key: Node
    last_key: Node
    is_exact: Node

    @classmethod
    def of(cls, keep: Node, shape: Shape) -> Band:
        """`keep` is that of a located problem, which shows the tables that differ between heads."""
        slopes, is_exact = _slopes(keep), graph.const(True, "bool")
        # The greatest value of each linear function in the band. With 64 bits, no difference of two sides wraps.
        directions = (1, -1), (-1, 1), (-1, 0), (1, 0), (0, -1), (0, 1)
        limits = {each: graph.const(_range(each, shape)[1], "int64") for each in directions}
        for condition in graph.frontier([keep], lambda node: node.op != "and"):
            sides = condition.args
            is_linear = condition.op in ("lt", "le") and all(side in slopes and side.dtype == "int32" for side in sides)
            if not is_linear or (direction := _combined(slopes, sides, -1)) not in limits:
                is_exact &= graph.const(condition.equals(True), "bool")
                continue
            at_origin = graph.substitute(sides, dict.fromkeys((ROW, COLUMN), graph.const(0, "int32")))
            small, large = (graph.cast(side, "int64") for side in at_origin)
            holds = _never_wraps(small, slopes[sides[0]], shape) & _never_wraps(large, slopes[sides[1]], shape)
            least = graph.const(_range(direction, shape)[0] - 1, "int64")
            limit = _clipped(large - small - (condition.op == "lt"), least, limits[direction])
            limits[direction], is_exact = graph.where(holds, limit, limits[direction]), is_exact & holds
        left, right, before_queries, last_query, before_keys, last_key = (
            graph.cast(limit, "int32") for limit in limits.values()
        )
        return cls(left, right, -before_queries, last_query, -before_keys, last_key, is_exact)


def needs_lists(problem: Attention, shape: Shape) -> bool:
    """Whether the mask is more than a band, so that only a list of its tiles can skip all the empty ones."""
    return Band.of(problem.located(shape).keep, shape).is_exact.equals(False)


def _slopes(keep: Node) -> dict[Node, Slopes]:
    """Those of each node that is linear in i and j, and the same for all heads."""
    slopes = {ROW: (1, 0), COLUMN: (0, 1)}
    for node in graph.walk([keep]):
        if node is H or any(arg not in slopes for arg in node.args):
            continue
        if not node.axes:
            slopes[node] = 0, 0
        elif node.op in ("add", "sub"):
            slopes[node] = _combined(slopes, node.args, 1 if node.op == "add" else -1)
    return slopes


def _combined(slopes: dict[Node, Slopes], sides: tuple[Node, ...], sign: int) -> Slopes:
    first, second = (slopes[side] for side in sides)
    return first[0] + sign * second[0], first[1] + sign * second[1]


def _range(slopes: Slopes, shape: Shape) -> tuple[int, int]:
    """The least and the greatest value of a linear function over all the pairs."""
    ends = slopes[0] * (shape.rows - 1), slopes[1] * (shape.columns - 1)
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def _never_wraps(origin: Node, slopes: Slopes, shape: Shape) -> Node:
    """Whether int32 holds a side of a comparison for every pair. If not, it is not linear after all."""
    low, high = _range(slopes, shape)
    least, most = -(2**31) - low, 2**31 - 1 - high
    if origin.op == "const" or slopes == (0, 0):
        return graph.const(slopes == (0, 0) or least <= origin.attr <= most, "bool")
    return (origin >= least) & (origin <= most)


def _clipped(value: Node, least: Node, most: Node) -> Node:
    if value.op == most.op == "const":
        return graph.const(max(min(value.attr, most.attr), least.attr), value.dtype)
    return apply("maximum", apply("minimum", value, most), least)
