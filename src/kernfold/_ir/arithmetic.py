"""Rewrites that trade the last bits of a result for speed, where that is safe.

They bring in operations that only generated kernels know: `fma`; the `fast_` forms of exp2, div,
sqrt and rsqrt, which may be two units in the last place off; and `shortcut(allowed, quick, safe)`,
which is `safe`, but may be `quick` in rows where that is allowed.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Sequence

from kernfold._ir import graph
from kernfold._ir.graph import I, J, Node, apply

# For each operation, the arguments in which a rounding error stays a rounding error.
# Anything else may feed a comparison, a floor or the edge of a domain.
_EVERY = slice(None)
_FORGIVING = dict.fromkeys(("add", "sub", "mul", "neg", "exp", "broadcast", "slice", "cat"), _EVERY)
_FORGIVING |= {"div": slice(1), "where": slice(1, None), "weighted": slice(1)}

_OPAQUE = ("pinned", "part")
# Within this distance, rounding a scaled coordinate moves it by at most 2.4e-7 widths.
_MOST_WIDTHS = 8


def fast_exp(power: Node) -> Node:
    return apply("fast_exp2", power * math.log2(math.e))


def relax(roots: Sequence[Node], exact: Sequence[bool], everywhere: bool = False) -> list[Node]:
    """Regroup products so that constant factors leave the loop, and use the fast functions.

    Roots marked `exact` keep IEEE arithmetic, unless `everywhere` is set.
    """
    order = graph.walk(roots, lambda node: node.op in _OPAQUE)
    strict = set() if everywhere else _strict(order, [root for root, keep in zip(roots, exact, strict=True) if keep])
    uses = collections.Counter([*roots, *(arg for node in order if node.op not in _OPAQUE for arg in node.args)])
    new: dict[Node, Node] = {}
    # Products whose factors are still open to regrouping by their only user.
    pending: dict[Node, list[Node]] = {}

    def finished(node: Node) -> Node:
        if node in pending:
            new[node] = _product(pending.pop(node))
        return new[node]

    def factors(node: Node) -> list[Node]:
        return pending.pop(node) if node in pending and uses[node] == 1 else [finished(node)]

    for node in order:
        first, last = (node.args[0], node.args[-1]) if node.args else (node, node)
        if node.op == "pinned":
            new[node] = graph.pinned(relax([first], [False], everywhere)[0])
        elif node.op == "part":
            new[node] = node
        elif node in strict and node.op in ("add", "sub"):
            # Left unfused, a · b - b · a is exactly 0.
            args = map(finished, node.args)
            new[node] = apply(node.op, *(graph.pinned(arg) if arg.op == "mul" else arg for arg in args))
        elif node in strict or not node.is_float or node.axes != I | J:
            new[node] = graph.rebuild(node, [finished(arg) for arg in node.args])
        elif node.op == "mul":
            pending[node] = factors(first)
            pending[node] += factors(last)
        elif node.op == "neg":
            pending[node] = [*factors(first), graph.const(-1, node.dtype)]
        elif node.op == "exp":
            new[node] = apply("fast_exp2", _product([*factors(first), graph.const(math.log2(math.e), node.dtype)]))
        elif node.op == "div" and last.axes != node.axes:
            pending[node] = [*factors(first), 1 / finished(last)]
        elif node.op == "div" and last.op == "sqrt":
            pending[node] = [*factors(first), apply("fast_rsqrt", finished(last.args[0]))]
        elif node.op in ("add", "sub") and node.dim == 1 and _is_short_dot(last) and uses[last] == 1:
            # The other term starts the chain of multiply-adds, which saves an addition.
            whole = finished(last.args[0])
            halves = whole.args if whole.op == "mul" else (whole, graph.const(1, whole.dtype))
            a, b = (graph.broadcast(half, whole.dim) for half in halves)
            products = (graph.take(a, at, 1) * graph.take(b, at, 1) for at in range(a.dim))
            new[node] = functools.reduce(functools.partial(apply, node.op), products, finished(first))
        elif node.op in ("div", "sqrt"):
            new[node] = apply(f"fast_{node.op}", *map(finished, node.args))
        else:
            new[node] = graph.rebuild(node, [finished(arg) for arg in node.args])
    return [finished(root) for root in roots]


def _is_short_dot(node: Node) -> bool:
    is_sum = node.op == "reduce" and node.attr == "add" and node.axes == I | J
    return is_sum and node.args[0].op == "mul" and node.args[0].dim <= 4


def prescale(roots: Sequence[Node]) -> list[Node]:
    """Give each relaxed Gaussian a second form, which scales the points and so saves a multiplication.

    That form rounds the scaled row, so a `shortcut` takes it only for rows within a few widths of the origin.
    """
    order = graph.walk(roots)
    uses = collections.Counter(arg for node in order for arg in node.args)
    # A pinned logit must not depend on which rows are computed beside it.
    pinned = set(graph.walk(node for node in order if node.op == "pinned"))
    exponents = [node.args[0] for node in order if node.op == "fast_exp2" and node not in pinned]
    shortcuts = {}
    for exponent in (exponent for exponent in exponents if exponent.op == "mul"):
        factor, distance = exponent.args
        if factor.axes & J or factor.dim > 1 or not _is_short_dot(distance) or exponent.dtype != "float32":
            continue
        difference, again = distance.args[0].args
        # If the difference is needed anyway, as in a gradient, nothing is saved.
        if difference is not again or difference.op != "sub" or (uses[distance], uses[difference]) != (1, 2):
            continue
        row, column = sorted(difference.args, key=lambda arg: arg.axes)
        if (row.axes, column.axes) == (I, J):
            scale = apply("sqrt", -factor)
            scaled = apply("fma", column, -scale, row * scale)
            is_near = graph.reduce("maximum", apply("abs", row * scale)) <= _MOST_WIDTHS
            shortcuts[exponent] = apply("shortcut", is_near, -graph.reduce("add", scaled * scaled), exponent)
    return graph.substitute(roots, shortcuts)


def split_row_factors(term: Node) -> tuple[Node, Node]:
    """A relaxed term as a product: of what is the same in every column, and the rest."""
    factors: list[Node] = []
    rest = term
    # `_product` multiplies from the left, and puts those factors first.
    while rest.op == "mul" and rest.axes & J:
        rest, factor = rest.args
        factors.insert(0, factor)
    outside = [factor for factor in (rest, *factors) if not factor.axes & J]
    inside = [factor for factor in (rest, *factors) if factor.axes & J]
    if not (outside and inside):
        return graph.const(1, term.dtype), term
    return _product(outside), _product(inside)


def _strict(order: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    strict = set(roots)
    for node in reversed(order):
        if node.op in _OPAQUE:
            continue
        positions = range(len(node.args))
        rule = _EVERY if node.op == "reduce" and node.attr == "add" else _FORGIVING.get(node.op, slice(0))
        forgiven = () if node in strict else positions[rule]
        if node.op == "div" and node not in strict and node.args[1].op == "sqrt":
            forgiven = positions
        strict.update(node.args[position] for position in positions if position not in forgiven)
    return strict


def _product(factors: Sequence[Node]) -> Node:
    """Multiply what is constant first, then what depends on one axis, and vectors last.

    The order must not depend on which axis is called i: see `graph.pinned`.
    """
    groups: dict[tuple[bool, int], list[Node]] = {}
    for factor in factors:
        groups.setdefault((factor.dim > 1, factor.axes), []).append(factor)
    ranked = sorted(groups, key=lambda group: (group[0], group[1].bit_count()))
    return functools.reduce(operator.mul, (functools.reduce(operator.mul, groups[group]) for group in ranked))


def contract(roots: Sequence[Node]) -> list[Node]:
    """Fuse each product into the sum that uses it.

    This is done here, and compilers are told not to, so that every kernel rounds an expression alike.
    """

    def fuse(node: Node) -> Node:
        if not node.is_float:
            return node
        if node.op == "reduce" and node.attr == "add" and node.args[0].op == "mul":
            factors = [graph.broadcast(factor, node.args[0].dim) for factor in node.args[0].args]
            return graph.make("reduce", factors, "fma", 1, node.dtype)
        if node.op in ("add", "sub"):
            a, b = node.args
            sign = 1 if node.op == "add" else -1
            if b.op == "mul":
                return apply("fma", b.args[0] * sign, b.args[1], a)
            if a.op == "mul":
                return apply("fma", *a.args, b * sign)
        return node

    return graph.rewrite(roots, fuse)
