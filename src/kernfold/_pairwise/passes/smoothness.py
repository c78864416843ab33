"""Proving by intervals that an expression is smooth over boxes of its operands.

Samples of a kernel can miss a jump, a kink or a narrow spike that clips the corner of a box. Intervals cannot.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.passes.enclosures import TRUE, Enclosure, either, enclose

# Over a wider range of its argument, one of these functions could rise and fall unseen between two samples.
_STEEP, _MAX_RANGE = ("exp", "expm1", "tanh", "erf", "erfc"), 64
# The same for a root or a pole, whose argument comes so much nearer to 0 in one place than in another.
_MAX_RATIO = 1e4
_STEPS = ("floor", "ceil", "nearest", "sign")


def _is_constant(a: Enclosure) -> Node:
    return a.low.eq(a.high)


def _is_decided(a: Enclosure) -> Node:
    return a.low | ~a.high


def _avoids_zero(a: Enclosure) -> Node:
    return (a.low > 0) & (a.high <= a.low * _MAX_RATIO) | (a.high < 0) & (a.low >= a.high * _MAX_RATIO)


def _keeps_sign(a: Enclosure) -> Node:
    return (a.low >= 0) | (a.high <= 0)


def _is_resolved(a: Enclosure) -> Node:
    return (a.high - a.low <= _MAX_RANGE) | (a.high < -_MAX_RANGE) | (a.low > _MAX_RANGE)


def _is_equality(node: Node) -> bool:
    return node.op in ("eq", "ne") and bool(node.axes)


def where_smooth(roots: Sequence[Node]) -> list[Node]:
    """The roots without their tests for equality, such as of a distance with 0, which `is_smooth` rules out."""

    def rule(node: Node) -> Node:
        return graph.broadcast(graph.const(node.op == "ne", "bool"), node.dim) if _is_equality(node) else node

    return graph.rewrite(roots, rule)


def _requirements(node: Node) -> list[tuple[Node, Callable[[Enclosure], Node]]]:
    """Expressions, each with a test that its bounds pass wherever the node's own operation is smooth."""
    op, first, last = node.op, node.args[0], node.args[-1]
    if _is_equality(node):
        return [(first.ne(last), lambda a: a.low)]
    if op in graph.COMPARISONS:
        return [(node, _is_decided)]
    if not node.is_float:
        return []
    if op in _STEPS or op == "modulo":
        return [(node if op in _STEPS else apply("floor", first / last), _is_constant)]
    if op in ("abs", "minimum", "maximum"):
        return [(first if op == "abs" else first - last, _keeps_sign)]
    if op == "reduce" and node.attr != "add":
        pairs = ((a, b) for a in range(first.dim) for b in range(a))
        return [(graph.take(first, a, 1) - graph.take(first, b, 1), _keeps_sign) for a, b in pairs]
    if op == "div":
        return [(factor, _avoids_zero) for factor in graph.frontier([last], lambda each: each.op != "mul")]
    if op in ("sqrt", "log", "pow", "atan2"):
        return [(first, _avoids_zero)]
    return [(first, _is_resolved)] if op in _STEEP else []


def is_smooth(roots: Sequence[Node], boxes: Mapping[Node, Enclosure]) -> Node:
    """A condition under which the roots are analytic throughout the boxes. It then holds in any smaller boxes too."""
    varying = [node for node in graph.walk(roots) if node.args and node.axes]
    required = [each for node in varying for each in _requirements(node) if each[0].axes]
    bounds = enclose([node for node, _ in required], boxes)
    passed = (~either([~test(own), own.unknown]) for (_, test), own in zip(required, bounds, strict=True))
    return functools.reduce(operator.and_, passed, TRUE)
