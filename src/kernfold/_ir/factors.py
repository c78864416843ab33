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

from kernfold._ir import graph
from kernfold._ir.enclosures import either
from kernfold._ir.graph import I, J, Node, apply, where

PRODUCTS = ("mul", "times")
# Constants are multiplied at once while their product lies between this and its inverse.
_MILD = 2.0**16
# A factor outside a sum magnifies what underflows inside. Past this size, a tiny sum is not trusted.
_LARGE = 2.0**10
# The same for terms that decay or are cut off, whose sums are often 0 by right.
_LARGE_IF_CUT = 2.0**32
_CUTTING = graph.COMPARISONS | {"exp", "erfc", "minimum", "maximum", "pow"}


class Factor(NamedTuple):
    value: Node
    divides: bool = False


def regrouped(factors: Sequence[Factor]) -> Node:
    """Their product, which is lost wherever a step of it is not a normal number."""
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
            size = apply("abs", product)
            is_abnormal = (size < float(np.finfo(dtype).tiny)) | size.eq(math.inf)
            lost.append(
                functools.reduce(operator.and_, (x.ne(0) for x in (before, value) if x.op != "const"), is_abnormal)
            )
    return apply("checked", product, functools.reduce(operator.or_, lost)) if lost else product


def losses(roots: Sequence[Node]) -> list[Node]:
    return [node.args[1] for node in graph.walk(roots) if node.op == "checked"]


def unchecked(roots: Sequence[Node], spoiled: int = 0) -> list[Node]:
    """Without the marks. A lost value becomes NaN if it depends on one of the `spoiled` axes."""

    def rule(node: Node) -> Node:
        if node.op != "checked":
            return node
        return where(node.args[1], math.nan, node.args[0]) if node.axes & spoiled else node.args[0]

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
        elif node.op != "div":
            inside[node] = apply(node.op, *map(taken, node.args))
        elif node.args[1].axes & J:
            inside[node] = taken(node.args[0]) / node.args[1]
        else:
            outside.append(Factor(node.args[1], divides=True))
            inside[node] = taken(node.args[0])
    return outside, inside.get(term, term)


def scaled_sum(factors: Sequence[Factor], total: Node, term: Node) -> Node:
    """The sum of `term`, times the factors that were taken out of it."""
    factor = regrouped(factors)
    inside = [node.op for node in graph.walk([term]) if node.axes & J]
    is_cut = not _CUTTING.isdisjoint(inside)
    limit = _LARGE_IF_CUT if is_cut else _LARGE
    if factor.op == "const" and abs(factor.attr) <= limit:
        return total if factor.equals(1) else apply("checked", factor * total, graph.const(False, "bool"))
    size, tiny = apply("abs", factor), math.sqrt(np.finfo(total.dtype).tiny)
    lost = [(apply("abs", total) < tiny) & (size > limit)]
    # In a longer product, a later factor can hide an underflow from the total.
    if not is_cut and sum(op in (*PRODUCTS, "div") for op in inside) > 1:
        lost.append(size > tiny**-0.75)
    return apply("checked", factor * total, either(lost))
