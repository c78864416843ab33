"""Products whose factors are multiplied in another order than they were written, and whether that left the range.

`checked(value, lost)` is `value`, which is not to be trusted where `lost` holds.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._pairwise.passes.enclosures import CUTTING, FALSE, either

PRODUCTS = ("mul", "times")
# Constants are multiplied at once while their product lies between this and its inverse.
_MILD = 2.0**16
# A product that is subnormal has lost few bits if it is within this ratio of its smaller factor.
_SLIGHT = 8
# A factor outside a sum magnifies what underflows inside. Past this size, a tiny sum is not trusted.
_LARGE = 2.0**10
# The same for sums that are often tiny by right: of terms that decay or are cut off, or in only some components.
_LARGE_IF_CUT = 2.0**34


class Factor(NamedTuple):
    value: Node
    divides: bool = False


def regrouped(factors: Sequence[Factor]) -> Node:
    """Multiply the factors. The product is `checked` if it could overflow or underflow."""
    product, lost = _multiplied(factors)
    return product if lost is FALSE else apply("checked", product, lost)


def _multiplied(factors: Sequence[Factor]) -> tuple[Node, Node]:
    """The factors' product, and whether a step of it is not a normal number."""
    dtype, constant, rest = factors[0].value.dtype, 1.0, []
    for value, divides in factors:
        is_known = value.op == "const" and value.attr != 0
        joined = (constant / value.attr if divides else constant * value.attr) if is_known else math.nan
        if 1 / _MILD <= abs(joined) <= _MILD:
            constant = joined
        else:
            rest.append(Factor(value, divides))
    product, lost = graph.const(constant, dtype), []
    for value, divides in rest:
        before, product = product, product / value if divides else product * value
        if divides or not (before.equals(1) or before.equals(-1)):
            size, least = apply("abs", product), apply("abs", before)
            least = least if divides else apply("minimum", least, apply("abs", value))
            # A factor that is 0 or subnormal itself has little to lose.
            underflows = (size < float(np.finfo(dtype).tiny)) & (size * _SLIGHT < least)
            lost.append(underflows | (size.eq(math.inf) & value.ne(0)))
    return product, functools.reduce(operator.or_, lost, FALSE)


def losses(roots: Sequence[Node]) -> list[Node]:
    return [node.args[1] for node in graph.walk(roots) if node.op == "checked"]


def unchecked(roots: Sequence[Node], poisoned: int = 0) -> list[Node]:
    """Drop the `checked` marks. A lost value becomes NaN if it depends on one of the `poisoned` axes."""

    def rule(node: Node) -> Node:
        if node.op != "checked":
            return node
        return where(node.args[1], math.nan, node.args[0]) if node.axes & poisoned else node.args[0]

    return graph.rewrite(roots, rule)


def split_row_factors(term: Node, uses: collections.Counter[Node]) -> tuple[list[Factor], Node]:
    """The factors of a term that are the same in every column, and the product of the others, as it was written."""

    def is_leaf(node: Node) -> bool:
        return node.op not in (*PRODUCTS, "neg", "div") or node.axes != I | J or (uses[node] > 1 and node is not term)

    one, outside = graph.const(1, term.dtype), []
    inside: dict[Node, Node] = {}

    def taken(node: Node) -> Node:
        if node.axes & J:
            return inside.get(node, node)
        outside.append(Factor(node))
        return one

    # A divisor stays whole.
    order, stack = [], [term]
    while stack:
        if not is_leaf(node := stack.pop()):
            order.append(node)
            stack += node.args[:1] if node.op == "div" else node.args
    for node in reversed(order):
        if node.op == "neg":
            outside.append(Factor(-one))
            inside[node] = taken(node.args[0])
        elif node.op == "div" and not node.args[1].axes & J:
            outside.append(Factor(node.args[1], divides=True))
            inside[node] = taken(node.args[0])
        else:
            a, b = taken(node.args[0]), node.args[1] if node.op == "div" else taken(node.args[1])
            # Two factors of a column meet for the first time, and can be checked once for all rows.
            are_new = a.axes == b.axes == J
            inside[node] = regrouped([Factor(a), Factor(b, node.op == "div")]) if are_new else apply(node.op, a, b)
    return outside, inside.get(term, term)


def scaled_sum(factors: Sequence[Factor], total: Node, term: Node) -> Node:
    """The sum of `term`, times the factors that were taken out of it."""
    factor, is_lost = _multiplied(factors)
    if factor.op == "const" and is_lost is FALSE:
        return total if factor.equals(1) else apply("checked", factor * total, FALSE)
    sizes = [apply("abs", 1 / value if divides else value) for value, divides in (Factor(factor), *factors)]
    lost = _magnified(functools.reduce(functools.partial(apply, "maximum"), sizes), total, term)
    product = factor * total
    if is_lost is not FALSE:
        # A tiny cotangent is common, and is not worth a second pass if it can be the last factor.
        *others, last = sorted(factors, key=lambda each: (each.value.axes, each.value.op != "const"))
        rest, is_lost_too = _multiplied([*others, Factor(total)])
        product = where(is_lost, rest / last.value if last.divides else rest * last.value, product)
        lost.append(is_lost & is_lost_too)
    return apply("checked", product, either(lost))


def _magnified(size: Node, total: Node, term: Node) -> list[Node]:
    """Where a factor of this size may have kept the term from underflowing."""
    inside = [node.op for node in graph.walk([term], lambda node: node.op == "checked") if node.axes & J]
    lost = [_is_tiny(total) & (size > _LARGE_IF_CUT)]
    if CUTTING.isdisjoint(inside):
        lost.append(~either([~_is_tiny(total)]) & (size > _LARGE))
        # In a longer product, a later factor can hide an underflow from the total.
        if sum(op in (*PRODUCTS, "div", "checked") for op in inside) > 1:
            lost.append(size > float(np.finfo(total.dtype).tiny) ** -0.375)
    return lost


def _is_tiny(total: Node) -> Node:
    return apply("abs", total) < math.sqrt(np.finfo(total.dtype).tiny)
