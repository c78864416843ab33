"""Exact arithmetic on whole numbers, as nodes of the graph.

Bounds choose the cheapest exact form: floats while they hold every value, and then integers of 32 or 64 bits. What may
outgrow those is carried twice, as its last 64 bits and as an estimate in float64, which together determine it.
An operation that can meet numbers too large even for that appends the condition for it to a list of `losses`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, cast, where
from kernfold._pairwise.formula.terms import MAX_LENGTH, check_operations
from kernfold._pairwise.problems.folds import Sum

# The least and the greatest value.
Bounds = tuple[int, int]

INT32: Bounds = (-(2**31), 2**31 - 1)
INT64: Bounds = (-(2**63), 2**63 - 1)
# Up to these magnitudes, floats hold every whole number.
EXACT_IN = {"float32": 2**24, "float64": 2**53}
# Below this magnitude, an estimate is near enough to say how often the last bits have wrapped.
_DETERMINED = 2**100
_WRAP = 2.0**64


def magnitude(bounds: Bounds) -> int:
    return max(-bounds[0], bounds[1])


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(*values: int) -> Bounds:
    """Repeated squares would make numbers of millions of digits, and so large a bound decides nothing."""
    return min(max(min(values), -(2**256)), 2**128), max(min(max(values), 2**256), -(2**128))


def _times(a: Bounds, b: Bounds) -> Bounds:
    return _hull(*(ours * theirs for ours in a for theirs in b))


class Whole(NamedTuple):
    bounds: Bounds
    # The value's last 64 bits. It may be int32 if the bounds allow that.
    bits: Node
    # In float64, to a few roundings.
    estimate: Node
    # In the call's dtype, to a few roundings, for a float function. Symbolic derivatives go through it.
    floated: Node

    @property
    def dim(self) -> int:
        return self.bits.dim

    @property
    def is_held(self) -> bool:
        """Whether `bits` is the value."""
        return within(self.bounds, INT64)

    @property
    def is_small(self) -> bool:
        """Whether `floated` is the value."""
        return magnitude(self.bounds) <= EXACT_IN[self.floated.dtype]

    @property
    def is_signed(self) -> bool:
        return self.bounds[0] < 0 < self.bounds[1]

    @property
    def rounded(self) -> Node:
        """The nearest float."""
        return self.floated if self.is_small else cast(self.bits if self.is_held else self.estimate, self.floated.dtype)

    @property
    def wide_bits(self) -> Node:
        return cast(self.bits, "int64")


def of_node(node: Node, bounds: Bounds, dtype: str) -> Whole:
    """Conditions, integers, or floats that are whole. With bounds past those of int64, the node is unsigned."""
    if bounds[1] > INT64[1]:
        estimate = cast(node, "float64") + where(node < 0, graph.const(_WRAP, "float64"), 0)
        return Whole(bounds, node, estimate, cast(estimate, dtype))
    bits = node if node.dtype.startswith("int") else cast(node, "int32" if within(bounds, INT32) else "int64")
    return Whole(bounds, bits, cast(node, "float64"), cast(node, dtype))


def constant(number: int, dtype: str) -> Whole:
    bounds = _hull(number)
    bits = graph.const((number - INT64[0]) % 2**64 + INT64[0], "int32" if within(bounds, INT32) else "int64")
    return Whole(bounds, bits, graph.const(number, "float64"), graph.const(number, dtype))


def _result(bounds: Bounds, bits: Node, estimate: Node, floated: Node, is_accurate: bool) -> Whole:
    """`floated` is the operation on the arguments' floats. Unless it `is_accurate`, it serves only for its slope."""
    result = Whole(bounds, bits, cast(bits, "float64") if within(bounds, INT64) else estimate, floated)
    nearest = cast(bits if result.is_held else estimate, floated.dtype)
    return result if is_accurate else result._replace(floated=apply("with_slope_of", nearest, floated))


def without_slopes(roots: Sequence[Node]) -> list[Node]:
    """Drop the `with_slope_of` marks, once the symbolic derivatives have been taken."""
    return graph.rewrite(roots, lambda node: node.args[0] if node.op == "with_slope_of" else node)


def _in_one_type(bounds: Bounds, args: Sequence[Whole]) -> list[Node]:
    is_narrow = within(bounds, INT32) and all(arg.bits.dtype == "int32" for arg in args)
    return [arg.bits if is_narrow else arg.wide_bits for arg in args]


def _corrected(bits: Node, estimate: Node) -> Node:
    """The number with these last bits that is nearest to the estimate."""
    low = cast(bits, "float64")
    return low + apply("floor", (estimate - low) * (1 / _WRAP) + 0.5) * _WRAP


def _is_lost(bits: Node, estimate: Node, size: Node, share: float = 2.0**-10) -> Node:
    """Whether terms whose magnitudes add up to `size` are undetermined, and have cancelled to `share` of it."""
    is_known = (size < float(_DETERMINED)) | (apply("abs", estimate) > size * share)
    return ~(is_known | (bits.eq(0) & estimate.eq(0)))


def _sizes(a: Whole, b: Whole) -> Node:
    return apply("abs", a.estimate) + apply("abs", b.estimate)


def arithmetic(op: str, a: Whole, b: Whole, losses: list[Node]) -> Whole:
    """A sum, difference or product."""
    (low, high), added = a.bounds, (-b.bounds[1], -b.bounds[0]) if op == "sub" else b.bounds
    if op == "mul":
        bounds = _hull(0, magnitude(a.bounds) ** 2) if a.bits is b.bits else _times(a.bounds, b.bounds)
    else:
        bounds = _hull(low + added[0], high + added[1])
    is_safe = within(bounds, INT64) and a.is_held and b.is_held
    bits = apply(op if is_safe else f"wrapping_{op}", *_in_one_type(bounds, [a, b]))
    estimate = apply(op, a.estimate, b.estimate)
    may_cancel = op != "mul" and (low < 0 < added[1] or added[0] < 0 < high)
    if may_cancel:
        if magnitude(a.bounds) + magnitude(b.bounds) >= _DETERMINED:
            losses.append(_is_lost(bits, estimate, _sizes(a, b)))
        estimate = _corrected(bits, estimate)
    is_accurate = (a.is_small and b.is_small) or not may_cancel
    return _result(bounds, bits, estimate, apply(op, a.floated, b.floated), is_accurate)


def rearranged(function: Callable[..., Node], *args: Whole) -> Whole:
    """A function that picks or joins components of its arguments."""
    bounds = _hull(*(end for arg in args for end in arg.bounds))
    estimate, floated = function(*(arg.estimate for arg in args)), function(*(arg.floated for arg in args))
    return _result(bounds, function(*_in_one_type(bounds, args)), estimate, floated, is_accurate=True)


def unary(op: str, a: Whole) -> Whole:
    """The negative, the magnitude or the sign."""
    bounds = {"neg": (-a.bounds[1], -a.bounds[0]), "abs": (0, magnitude(a.bounds)), "sign": (-1, 1)}[op]
    if a.is_held and within(bounds, INT64):
        bits = apply(op, *_in_one_type(bounds, [a]))
    elif op == "sign":
        bits = where(a.estimate < 0, -1, cast(a.estimate > 0, "int32"))
    else:
        negated = apply("wrapping_sub", 0, a.wide_bits)
        bits = negated if op == "neg" else where(a.estimate < 0, negated, a.wide_bits)
    return _result(bounds, bits, apply(op, a.estimate), apply(op, a.floated), is_accurate=True)


def compare(op: str, a: Whole, b: Whole, losses: list[Node]) -> Node:
    if a.is_held and b.is_held:
        return apply(op, *_in_one_type(INT32, [a, b]))
    bits, estimate = apply("wrapping_sub", a.wide_bits, b.wide_bits), a.estimate - b.estimate
    # Two numbers that nearly cancel are both large.
    if min(magnitude(a.bounds), magnitude(b.bounds)) >= _DETERMINED // 4:
        losses.append(_is_lost(bits, estimate, _sizes(a, b), 2.0**-36))
    return apply(op, _corrected(bits, estimate), 0)


def beside_float(op: str, a: Whole, number: Node, is_first: bool) -> Node:
    """A sum, difference or comparison with a number in float64."""
    upper, lower = a.estimate, graph.const(0, "float64")
    if magnitude(a.bounds) > EXACT_IN["float64"]:
        # The estimate is a multiple of 4 wherever it has been rounded by much, and the last bits say by how much.
        has_bits = apply("abs", a.estimate) < 1.5 * _WRAP
        quarter = cast(where(has_bits, a.estimate * 0.25, 0), "int64")
        rest = apply("wrapping_sub", a.wide_bits, apply("wrapping_mul", quarter, 4))
        upper, lower = where(has_bits, cast(quarter, "float64") * 4, upper), where(has_bits, cast(rest, "float64"), 0)
    if op == "add":
        return (upper + number) + lower
    difference = (upper - number) + lower if is_first else (number - upper) - lower
    return difference if op == "sub" else apply(op, difference, 0)


def better(op: str, a: Whole, b: Whole, losses: list[Node]) -> Whole:
    """The minimum or the maximum."""
    if a.is_held and b.is_held:
        return rearranged(functools.partial(apply, op), a, b)
    takes_b = compare("lt", b, a, losses) if op == "minimum" else compare("lt", a, b, losses)
    return rearranged(functools.partial(where, takes_b), b, a)._replace(floated=apply(op, a.floated, b.floated))


def best_component(op: str, a: Whole, losses: list[Node]) -> Whole:
    if a.is_held:
        return rearranged(functools.partial(graph.reduce, op), a)
    check_operations(20 * a.dim, f"Comparing {a.dim} components that may pass 64 bits needs")
    components = (rearranged(functools.partial(graph.take, start=at, dim=1), a) for at in range(a.dim))
    return functools.reduce(lambda best, other: better(op, best, other, losses), components)


def first_best(op: str, a: Whole, losses: list[Node]) -> Node:
    if a.is_held:
        return graph.first_best(op, a.floated if a.is_small else a.bits)
    attains = compare("eq", a, best_component(op, a, losses), losses)
    return graph.reduce("minimum", where(attains, graph.iota(a.dim), a.dim))


def _total(a: Whole, add: Callable[[Node], Node], counts: Bounds, losses: list[Node]) -> Whole:
    bounds = _times(a.bounds, counts)
    bits, estimate = add(*_in_one_type(bounds, [a])), add(a.estimate)
    if a.is_signed and magnitude(bounds) >= _DETERMINED:
        losses.append(_is_lost(bits, estimate, add(apply("abs", a.estimate))))
    is_accurate = magnitude(bounds) <= EXACT_IN[a.floated.dtype] or not a.is_signed
    return _result(bounds, bits, _corrected(bits, estimate), add(a.floated), is_accurate)


def sum_of_components(a: Whole, losses: list[Node]) -> Whole:
    return _total(a, functools.partial(graph.reduce, "add"), (a.dim, a.dim), losses)


def sum_of_pairs(a: Whole, keep: Node | None, losses: list[Node]) -> Whole:
    return _total(a, lambda term: Sum()(term, keep=keep)[0], (0, MAX_LENGTH), losses)


def remainder(a: Whole, modulus: Whole, losses: list[Node]) -> Whole:
    """The remainder, with the sign of the modulus. It means nothing where the modulus is 0."""
    dividend, divisor = _in_one_type((0, magnitude(modulus.bounds)), [a, modulus])
    if not a.is_held:
        # Taking away a near multiple leaves a number that 64 bits hold.
        is_known = apply("abs", a.estimate) < float(_DETERMINED)
        quotient = where(is_known & divisor.ne(0), a.estimate / modulus.estimate, 0)
        upper = apply("floor", quotient * 2.0**-44)
        lower = cast(quotient - upper * 2.0**44, "int64")
        multiple = apply("wrapping_add", apply("wrapping_mul", cast(upper, "int64"), 2**44), lower)
        dividend = apply("wrapping_sub", dividend, apply("wrapping_mul", multiple, divisor))
        if magnitude(a.bounds) >= _DETERMINED:
            losses.append(~is_known)
    if magnitude(modulus.bounds) > (largest := INT64[1] if a.is_held else 2**62):
        losses.append(compare("lt", constant(largest, a.floated.dtype), unary("abs", modulus), losses))
    # No step overflows, or divides a negative number.
    negated = apply("wrapping_sub", 0, divisor) if divisor.dtype == "int64" else -divisor
    size = apply("maximum", where(divisor < 0, negated, divisor), 1)
    folded = where(dividend < 0, -1 - dividend, dividend) % size
    rest = where(dividend < 0, size - 1 - folded, folded)
    low, high = max(modulus.bounds[0], INT64[0]), min(modulus.bounds[1], INT64[1])
    rest = where((divisor < 0) & rest.ne(0), rest - size, rest)
    return of_node(rest, (min(0, low + 1), max(0, high - 1)), a.floated.dtype)


def least(select: Callable[[Node], Sequence[Node]], a: Whole) -> tuple[Whole, Node]:
    """The values that `select` picks, and their indices. Where an index is -1, the value means nothing."""
    (low, high), dtype = a.bounds, a.floated.dtype
    # The greatest integer of a type is no candidate.
    if a.is_held and high < INT64[1]:
        key, index = select(a.bits if high < INT32[1] else a.wide_bits)
        return of_node(key, a.bounds, dtype), index
    # Integers order the values of a window of 2⁶⁴, and estimates order the others. Both agree on the places of those.
    shift = constant(low - INT64[0] if high - low < 2**64 else -INT64[0] * (low >= 0), dtype)
    shifted = arithmetic("sub", a, shift, [])
    is_inside = _corrected(shifted.bits, shifted.estimate).eq(cast(shifted.bits, "float64")) & (shifted.bits < INT64[1])
    outer_key = where(shifted.estimate < 0, graph.const(INT64[0], "int64"), INT64[1])
    key, index = select(where(is_inside, shifted.bits, outer_key))
    outer, outer_index = select(where(is_inside, 0, shifted.estimate))
    inner = arithmetic("add", of_node(key, INT64, dtype), shift, [])
    estimate = where(outer.eq(0), inner.estimate, outer + shift.estimate)
    # No outer value may pass for one that fits an integer result.
    bits = inner.bits if high - low < 2**64 else where(outer.eq(0), inner.bits, INT64[0])
    return Whole(a.bounds, bits, estimate, cast(estimate, dtype)), where(outer.eq(0), index, outer_index)
