"""Rewrites that trade the last bits of a result for speed, where that is safe.

They bring in operations that only generated kernels know: `fma`; the `fast_` forms of exp2, div,
sqrt and rsqrt, which may be two units in the last place off; and `shortcut(allowed, quick, safe)`,
which is `safe`, but may be `quick` in rows where that is allowed. Factors that they regroup are `checked`.

They also bring in the `fast_` forms of other functions. The `_PARTIAL` ones give NaN for rare arguments such as
a huge angle. So these stand only where NaN is sure to reach the sum, whose row is then computed again.
`flushing_log` may give -inf for a subnormal number, so it stands only where that is sure to reach the sum too.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

from kernfold._core.codegen.vector_math import PLAIN_FORMS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply
from kernfold._pairwise.passes.enclosures import either
from kernfold._pairwise.passes.factors import PRODUCTS, Factor, losses, regrouped, unchecked

# For each operation, the arguments in which a rounding error stays a rounding error, and NaN stays NaN.
# Anything else may feed a comparison, a floor or the edge of a domain.
_EVERY = slice(None)
_FORGIVING = dict.fromkeys(("add", "sub", *PRODUCTS, "neg", "exp", "broadcast", "slice", "cat", "frozen"), _EVERY)
_FORGIVING |= {"div": slice(1), "where": slice(1, None), "weighted": slice(1), "spread": slice(1)}

_PARTIAL = PLAIN_FORMS.keys() - {"fast_log", "fast_log1p", "fast_atanh"}
# These have steps, so the last bit of an argument may matter. So has whatever makes a condition or an integer.
_STEPPED = ("floor", "ceil", "nearest", "sign", "modulo")
# Up to this size, an exponent of n + 1/2 becomes a root and products. Each factor adds to the error.
MAX_HALF_POWER = 8

_OPAQUE = ("pinned", "part")
# Within this distance, rounding a scaled coordinate moves it by at most 2.4e-7 widths.
_MAX_WIDTHS = 8


def fast_exp(power: Node) -> Node:
    return apply("fast_exp2", power * math.log2(math.e))


def relax(roots: Sequence[Node], everywhere: bool = False, is_logit: bool = False) -> list[Node]:
    """Terms of sums, with the fast functions, and with a pair's constant factors multiplied together first.

    A row whose sum is then not finite, or that has lost a `checked` factor, must be computed again `as_written`.
    `everywhere` takes the fast functions even for what feeds a comparison.
    """
    order = graph.walk(roots, lambda node: node.op in _OPAQUE)
    strict, tested = _strict(order), _tested(order)
    bounded = {*strict, *graph.walk(node for node in order if node.op == "exp")}
    uses = collections.Counter([*roots, *(arg for node in order if node.op not in _OPAQUE for arg in node.args)])
    new: dict[Node, Node] = {}
    # Values of a pair, each with the factors that its only user may still add to.
    pending: dict[Node, tuple[Node, list[Factor]]] = {}

    def finished(node: Node) -> Node:
        if node in pending:
            new[node] = _scaled(*pending.pop(node))
        return new[node]

    def scaled(node: Node, factor: Factor) -> tuple[Node, list[Factor]]:
        if node in pending and uses[node] == 1 and _may_join([*pending[node][1], factor], is_logit):
            core, factors = pending.pop(node)
            return core, [*factors, factor]
        return finished(node), [factor]

    def unscaled(node: Node) -> tuple[Node, list[Factor]]:
        """Split off the chain rule's signs, halves and doubles, which mostly cancel further on."""
        if node not in pending or uses[node] > 1:
            return finished(node), []
        core, factors = pending.pop(node)
        small = [each for each in factors if each.value.op == "const" and abs(each.value.attr) in (0.5, 1, 2)]
        rest = [each for each in factors if each.value.op != "const" or abs(each.value.attr) not in (0.5, 1, 2)]
        return _scaled(core, rest), small

    for node in order:
        first, last = (node.args[0], node.args[-1]) if node.args else (node, node)
        if node.op == "pinned":
            logit = relax([first], everywhere, is_logit=True)
            may_hide = node in tested and is_partial(logit)
            new[node] = as_written([node], everywhere)[0] if may_hide else graph.pinned(*logit)
        elif node.op == "part":
            new[node] = node
        elif node.op == "pow" and node.axes == I | J and node not in tested and _is_half_whole(last):
            new[node] = _half_power(finished(first), last.attr)
        elif node.op == "log" and node.axes == I | J and node not in bounded and not is_logit:
            new[node] = apply("flushing_log", finished(first))
        elif f"fast_{node.op}" in PLAIN_FORMS and node.axes == I | J and node not in tested:
            new[node] = apply(f"fast_{node.op}", *map(finished, node.args))
        elif node in strict:
            new[node] = _unrelaxed(node, [finished(arg) for arg in node.args], everywhere)
        elif node.op in PRODUCTS and (first.axes == I | J) != (last.axes == I | J):
            core, factor = (first, last) if first.axes == I | J else (last, first)
            pending[node] = scaled(core, Factor(finished(factor)))
        elif node.op == "times" and node.axes == I | J:
            (a, of_a), (b, of_b) = unscaled(first), unscaled(last)
            pending[node] = a * b, of_a + of_b
        elif node.op in PRODUCTS:
            new[node] = finished(first) * finished(last)
        elif not node.is_float or node.axes != I | J:
            new[node] = graph.rebuild(node, [finished(arg) for arg in node.args])
        elif node.op == "neg":
            pending[node] = scaled(first, Factor(graph.const(-1, node.dtype)))
        elif node.op == "exp":
            new[node] = apply("fast_exp2", _scaled(*scaled(first, Factor(graph.const(math.log2(math.e), node.dtype)))))
        elif node.op == "div" and last.axes != node.axes:
            pending[node] = scaled(first, Factor(finished(last), divides=True))
        elif node.op == "div" and last.op == "sqrt":
            new[node] = finished(first) * apply("fast_rsqrt", finished(last.args[0]))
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


def is_partial(roots: Sequence[Node]) -> bool:
    return any(node.op in _PARTIAL for node in graph.walk(roots))


def _is_half_whole(exponent: Node) -> bool:
    return exponent.op == "const" and abs(exponent.attr) < MAX_HALF_POWER and exponent.attr % 1 == 0.5


def _half_power(base: Node, exponent: float) -> Node:
    # The root of -inf is NaN, but its powers are those of inf. A sum of squares needs no such care.
    squares = base.args[0] if base.op == "reduce" and base.attr == "add" else base
    if not (squares.op == "mul" and squares.args[0] is squares.args[1]):
        base = graph.where(base.eq(-math.inf), math.inf, base)
    # The root of -0 is -0, but its powers are positive.
    if exponent < -3:
        # A high power of the root would multiply its error.
        return apply("abs", apply("fast_div", apply("fast_rsqrt", base), graph.whole_power(base, int(-exponent))))
    if exponent < 0:
        return graph.whole_power(apply("abs", apply("fast_rsqrt", base)), round(-2 * exponent))
    root = apply("fast_sqrt", base)
    return root * graph.whole_power(base, math.floor(exponent)) if exponent > 1 else root


def _scaled(core: Node, factors: Sequence[Factor]) -> Node:
    scale = regrouped(factors) if factors else graph.const(1, core.dtype)
    if scale.equals(-1) and core.op == "mul":
        # The sign goes to the cheaper factor, and the product can still be fused into a sum.
        cheap, other = sorted(core.args, key=lambda arg: (arg.dim, arg.axes.bit_count()))
        return -cheap * other
    return scale * core


def _may_join(factors: Sequence[Factor], is_logit: bool) -> bool:
    """Checking a column's product costs as much as it saves. A logit must not depend on which axis is called i."""
    varied = [factor.value for factor in factors if factor.value.op != "const"]
    return len(varied) <= 1 or not any(value.axes & (I | J if is_logit else J) for value in varied)


def as_written(roots: Sequence[Node], everywhere: bool = False) -> list[Node]:
    """The terms with IEEE rounding, unless `everywhere` is set. Logits stay relaxed wherever that loses nothing."""
    new: dict[Node, Node] = {}
    for node in graph.walk(roots, lambda node: node.op in _OPAQUE):
        if node.op == "pinned":
            relaxed = relax(node.args, everywhere, is_logit=True)
            (logit,), lost = unchecked(relaxed), losses(relaxed)
            if lost or is_partial(relaxed) or any(each.op == "times" for each in graph.walk(node.args)):
                logit = graph.where(either(lost) | logit.ne(logit), as_written(node.args, everywhere)[0], logit)
            new[node] = graph.pinned(logit)
        else:
            new[node] = node if node.op == "part" else _unrelaxed(node, [new[arg] for arg in node.args], everywhere)
    return [new[root] for root in roots]


def _unrelaxed(node: Node, args: Sequence[Node], is_fast: bool) -> Node:
    if is_fast and node.is_float and node.axes == I | J:
        if node.op == "exp":
            return fast_exp(*args)
        if node.op in ("div", "sqrt"):
            return apply(f"fast_{node.op}", *args)
    elif node.op in ("add", "sub"):
        # Left unfused, a · b - b · a is exactly 0.
        args = [graph.pinned(arg) if arg.op == "mul" else arg for arg in args]
    return graph.rebuild(node, args)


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
            is_near = graph.reduce("maximum", apply("abs", row * scale)) <= _MAX_WIDTHS
            shortcuts[exponent] = apply("shortcut", is_near, -graph.reduce("add", scaled * scaled), exponent)
    return graph.substitute(roots, shortcuts)


def _strict(order: Sequence[Node]) -> set[Node]:
    strict: set[Node] = set()
    for node in reversed(order):
        if node.op in _OPAQUE:
            continue
        positions = range(len(node.args))
        rule = _EVERY if node.op == "reduce" and node.attr == "add" else _FORGIVING.get(node.op, slice(0))
        forgiven = () if node in strict else positions[rule]
        if node.op == "div" and node not in strict and (node.args[1].op == "sqrt" or _is_logistic(node.args[1])):
            forgiven = positions
        strict.update(node.args[position] for position in positions if position not in forgiven)
    return strict


def _is_logistic(divisor: Node) -> bool:
    """Whether it is 1 + exp(f), in which nothing cancels."""
    return divisor.op == "add" and divisor.args[0].equals(1) and divisor.args[1].op == "exp"


def _tested(order: Sequence[Node]) -> set[Node]:
    """The nodes that feed a step, which could hide their NaN."""
    tested: set[Node] = set()
    for node in reversed(order):
        if node.op not in _OPAQUE and (node in tested or not node.is_float or node.op in _STEPPED):
            tested.update(node.args)
    return tested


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
