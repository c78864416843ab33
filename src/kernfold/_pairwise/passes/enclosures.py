"""Interval arithmetic as further expressions, so that a kernel can bound a formula over a box of its operands.

Rounding is monotonic, so an operation on the ends of its arguments bounds the very value that the kernel computes.
Only the functions that are not correctly rounded need slack. That keeps zeros and ties exact, which the bounds on
arrays in `intervals.py` do not.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen.vector_math import PLAIN_FORMS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

TRUE, FALSE = graph.const(True, "bool"), graph.const(False, "bool")
# The least argument of each function that rises or falls throughout its domain.
_RISING = dict.fromkeys(("exp", "fast_exp2", "expm1", "tanh", "erf", "atan", "sinh", "asinh", "sign"), -math.inf)
_RISING |= dict.fromkeys(("floor", "ceil", "nearest"), -math.inf)
_RISING |= {"sqrt": 0, "fast_sqrt": 0, "log": 0, "log1p": -1, "asin": -1, "atanh": -1, "acosh": 1}
_FALLING = {"erfc": -math.inf, "fast_rsqrt": 0, "acos": -1}
_AT_MOST_1 = ("asin", "acos", "atanh")
# Where lgamma is least among positive numbers, and a little less than its value there.
_LGAMMA_BOTTOM = 1.4616321449683623, -0.1214863
_CORRECTLY_ROUNDED = frozenset({"sqrt", "floor", "ceil", "nearest", "sign", "div"})
# No backend's function is further off than this, in units of the last place.
_SLACK = 64
_MAX_UNROLLED, _MAX_SEARCHED = 16, 64
# The operations that can make a term decay or vanish.
CUTTING = graph.COMPARISONS | {"exp", "erfc", "minimum", "maximum", "pow"}


class Enclosure(NamedTuple):
    """Each component lies in [low, high], infinities included, unless `unknown` holds. False is less than true."""

    low: Node
    high: Node
    unknown: Node = FALSE  # One for all components. With it, a value may be anything, or NaN.

    @property
    def magnitude(self) -> Node:
        """An upper bound on the absolute value."""
        return apply("abs", self.low) if self.low is self.high else _greatest([-self.low, self.high])

    @property
    def is_unbounded(self) -> Node:
        """Whether arithmetic on it could meet NaN or make one."""
        if self.low.op != "const":
            return either([self.unknown, ~(self.high - self.low < math.inf)])
        if self.low is not self.high:
            return either([self.unknown, ~(self.magnitude < math.inf)])
        return self.unknown if math.isfinite(self.low.attr) else TRUE


def box(low: Node, high: Node) -> Enclosure:
    return Enclosure(low, high, either([~(low <= high)]) if low.is_float else FALSE)


def either(conditions: Iterable[Node]) -> Node:
    """Whether any component of any condition holds."""
    kept = [graph.reduce("or", each) for each in dict.fromkeys(conditions) if each is not FALSE]
    return TRUE if TRUE in kept else functools.reduce(operator.or_, kept) if kept else FALSE


def enclose(roots: Sequence[Node], boxes: Mapping[Node, Enclosure]) -> list[Enclosure]:
    """The enclosures of `roots` for one row, given those of the leaves that depend on j."""
    found = dict(boxes)
    for node in graph.walk(roots, lambda node: node in boxes or not node.axes & graph.J):
        if node in found:
            continue
        if node.op == "const":
            found[node] = Enclosure(node, node, TRUE if math.isnan(node.attr) else FALSE)
        elif not node.axes & graph.J:
            found[node] = box(node, node)
        else:
            bounded = _rule(node, [found[arg] for arg in node.args]) if node.args else None
            found[node] = bounded or _anything(node)
    return [found[root] for root in roots]


def _anything(node: Node) -> Enclosure:
    if node.dtype == "bool":
        return Enclosure(graph.broadcast(FALSE, node.dim), graph.broadcast(TRUE, node.dim))
    zero = graph.broadcast(graph.const(0, node.dtype), node.dim)
    return Enclosure(zero, zero, TRUE)


def _rule(node: Node, args: Sequence[Enclosure]) -> Enclosure | None:
    op, a, b = PLAIN_FORMS.get(node.op, node.op), args[0], args[-1]
    unknown = either(arg.unknown for arg in args)
    if op in ("pinned", "frozen", "spread"):
        return a
    if op in ("slice", "cat", "broadcast", "and", "or", "minimum", "maximum") or _keeps_order(node):
        lows, highs, _ = zip(*args, strict=True)
        return Enclosure(graph.rebuild(node, lows), graph.rebuild(node, highs), unknown)
    if op == "not":
        return Enclosure(~a.high, ~a.low)
    if op == "pick":
        # Any entry may be the one. Going through a long table would take longer than the pairs that it saves.
        ends = graph.reduce("minimum", a.low), graph.reduce("maximum", a.high)
        return Enclosure(*ends, a.unknown) if node.is_float and node.attr <= _MAX_SEARCHED else None
    if op == "where":
        return _where(*args)
    if op in graph.COMPARISONS:
        return _compare(op, a, b, unknown) if node.args[0].dtype != "bool" else None
    if not (node.is_float and node.args[0].is_float):
        return None
    if op == "neg":
        return Enclosure(-a.high, -a.low, unknown)
    if op == "abs":
        return _absolute(a)
    if op in _RISING or op in _FALLING:
        least, ends = (_RISING[op], a[:2]) if op in _RISING else (_FALLING[op], a[1::-1])
        outside = [a.low < least if least > -math.inf else FALSE, a.high > 1 if op in _AT_MOST_1 else FALSE]
        return _widened(op, Enclosure(apply(op, ends[0]), apply(op, ends[1]), either([unknown, *outside])))
    if op == "cosh":
        return _widened(op, Enclosure(apply(op, _absolute(a).low), apply(op, a.magnitude), unknown))
    if op == "lgamma":
        ends, (bottom, least) = (apply(op, a.low), apply(op, a.high)), _LGAMMA_BOTTOM
        low = where((a.low <= bottom) & (a.high >= bottom), least, _least(ends))
        return _widened(op, Enclosure(low, _greatest(ends), either([unknown, a.low <= 0])))
    return _arithmetic(node, args, either(arg.is_unbounded for arg in args))


def _keeps_order(node: Node) -> bool:
    if node.op == "cast":
        return node.dtype != "bool" and (node.is_float or node.args[0].dtype == "bool")
    return node.op == "reduce" and node.attr in ("and", "or", "minimum", "maximum")


def _where(condition: Enclosure, a: Enclosure, b: Enclosure) -> Enclosure:
    least, greatest = (operator.and_, operator.or_) if a.low.dtype == "bool" else (_minimum, _maximum)
    return Enclosure(
        where(condition.low, a.low, where(condition.high, least(a.low, b.low), b.low)),
        where(condition.low, a.high, where(condition.high, greatest(a.high, b.high), b.high)),
        either(
            taken & each.unknown
            for taken, each in ((condition.high, a), (~condition.low, b))
            if each.unknown is not FALSE
        ),
    )


def _compare(op: str, a: Enclosure, b: Enclosure, unknown: Node) -> Enclosure:
    if op in ("lt", "le"):
        return Enclosure(apply(op, a.high, b.low) & ~unknown, apply(op, a.low, b.high) | unknown)
    may_equal = ((a.low <= b.high) & (b.low <= a.high)) | unknown
    must_equal = a.low.eq(b.high) & a.high.eq(b.low) & ~unknown
    return Enclosure(must_equal, may_equal) if op == "eq" else Enclosure(~may_equal, ~must_equal)


def _absolute(a: Enclosure) -> Enclosure:
    return Enclosure(_greatest([a.low, -a.high, graph.const(0, a.low.dtype)]), a.magnitude, a.unknown)


def _arithmetic(node: Node, args: Sequence[Enclosure], unknown: Node) -> Enclosure | None:
    """Enclose an arithmetic operation. Its arguments are finite, unless `unknown` holds."""
    op, a, b = PLAIN_FORMS.get(node.op, node.op), args[0], args[-1]
    if op == "add":
        return Enclosure(a.low + b.low, a.high + b.high, unknown)
    if op == "sub":
        return Enclosure(a.low - b.high, a.high - b.low, unknown)
    if op in ("mul", "times", "fma"):
        return Enclosure(*_product(args[0], args[1], node.args[0] is node.args[1], *args[2:]), unknown)
    if op == "reduce":
        return _sum(node, args, unknown)
    if op in ("div", "fast_div", "pow"):
        at_pole = a.low <= 0 if op == "pow" else (b.low <= 0) & (b.high >= 0)
        values = [apply(op, *ends) for ends in itertools.product(a[:2], b[:2])]
        return _widened(op, Enclosure(_least(values), _greatest(values), either([unknown, at_pole])))
    if op == "modulo":
        return _modulo(a, b, unknown)
    if op in ("sin", "cos"):
        one = graph.broadcast(graph.const(1, node.dtype), node.dim)
        return _widened(op, Enclosure(-one, one, unknown))
    return None


def _modulo(a: Enclosure, b: Enclosure, unknown: Node) -> Enclosure:
    """A remainder rises with its argument, until it wraps round."""
    low, high, zero = apply("modulo", a.low, b.low), apply("modulo", a.high, b.low), graph.const(0, a.low.dtype)
    rises = b.low.eq(b.high) & (a.high - a.low < 0.99 * apply("abs", b.low)) & (low <= high)
    unknown = either([unknown, (b.low <= 0) & (b.high >= 0)])
    return Enclosure(where(rises, low, _minimum(b.low, zero)), where(rises, high, _maximum(b.high, zero)), unknown)


def _product(a: Enclosure, b: Enclosure, is_square: bool, added: Enclosure | None = None) -> tuple[Node, Node]:
    def times(factors: Sequence[Node], end: int) -> Node:
        return factors[0] * factors[1] if added is None else apply("fma", *factors, added[end])

    if is_square:
        low, high, _ = _absolute(a)
        return times([low, low], 0), times([high, high], 1)
    corners = list(itertools.product(a[:2], b[:2]))
    return _least([times(factors, 0) for factors in corners]), _greatest([times(factors, 1) for factors in corners])


def _sum(node: Node, args: Sequence[Enclosure], unknown: Node) -> Enclosure | None:
    """Enclose a sum of components, or of their products. Partial sums may overflow, but they never make NaN."""
    if node.attr == "add" or node.args[0] is node.args[1]:
        ends = args[0] if node.attr == "add" else _absolute(args[0])
        return Enclosure(
            graph.rebuild(node, [ends.low] * len(args)), graph.rebuild(node, [ends.high] * len(args)), unknown
        )
    if node.args[0].dim > _MAX_UNROLLED:
        return None
    total = None
    for at in range(node.args[0].dim):
        a, b = (Enclosure(graph.take(arg.low, at, 1), graph.take(arg.high, at, 1)) for arg in args)
        total = Enclosure(*_product(a, b, False, total), unknown)
    return total


def _widened(op: str, a: Enclosure) -> Enclosure:
    if op in _CORRECTLY_ROUNDED:
        return a
    limits = np.finfo(a.low.dtype)
    more, less, tiny = 1 + _SLACK * float(limits.eps), 1 - _SLACK * float(limits.eps), float(limits.tiny)

    def above(end: Node) -> Node:
        return where(end > 0, end * more + tiny, end * less)

    return Enclosure(-above(-a.low), above(a.high), a.unknown)


# These may drop NaN, which only `unknown` reports.
def _maximum(a: Node, b: Node) -> Node:
    return where(b > a, b, a)


def _minimum(a: Node, b: Node) -> Node:
    return where(b < a, b, a)


def _greatest(values: Iterable[Node]) -> Node:
    return functools.reduce(_maximum, dict.fromkeys(values))


def _least(values: Iterable[Node]) -> Node:
    return functools.reduce(_minimum, dict.fromkeys(values))
