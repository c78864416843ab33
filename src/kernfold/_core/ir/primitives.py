"""The table of primitives: what each means, and its partial derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.ir.graph import Node, Operand, apply, const, where


class Only(NamedTuple):
    """A partial derivative that counts where `condition` holds. Elsewhere nothing flows, not even NaN."""

    condition: Node
    factor: Operand | list[Operand] = 1


# A list is a product that may be out of range by itself. A tangent takes its factors in turn, and a cotangent takes
# them from the last, so that what lies between them is a derivative too.
Partial = Operand | list[Operand] | Only | None


class Primitive(NamedTuple):
    # The function of NumPy, or else of `scipy.special` or `jax.lax`, that defines it.
    meaning: str
    # From the result and the arguments to one partial for each argument. None if piecewise constant.
    partials: Callable[..., Sequence[Partial]] | None = None


def _better(wins: Callable[[Node, Node], Node]) -> Callable[..., Sequence[Partial]]:
    def partials(out: Node, a: Node, b: Node) -> Sequence[Partial]:
        share = where(a.eq(b), const(0.5, out.dtype), 1)
        return Only(~wins(b, a), share), Only(~wins(a, b), share)

    return partials


def _sech_squared(a: Node) -> Node:
    # 1 - tanh² would lose every digit in the tails.
    decay = apply("exp", -2 * where(a < 0, -a, a))
    return 4 * decay / ((1 + decay) * (1 + decay))


def _asinh_slope(a: Node) -> Node:
    # Scaled, since the square could leave the range.
    shrink = where(apply("abs", a) > 2.0**40, 1 / apply("frozen", apply("abs", a)), 1)
    scaled = where(shrink > 0, a * shrink, 1)
    return shrink / apply("sqrt", shrink * shrink + scaled * scaled)


def _erf_slope(a: Node) -> Node:
    return 2 / math.sqrt(math.pi) * apply("exp", -(a * a))


def _product(out: Node, a: Node, b: Node) -> Sequence[Partial]:
    return ([a, 2], None) if a is b else (b, a)


def _power(out: Node, a: Node, b: Node) -> Sequence[Partial]:
    if is_inverse_power(out):
        return [1 / a, out, b], None
    # As for sqrt, a root has the slope 0 at 0.
    is_root = const(0 <= b.attr < 1, "bool") if b.op == "const" else (b >= 0) & (b < 1)
    return Only(~(is_root & a.eq(0)), [apply("pow", a, b - 1), b]), Only(a.ne(0), [apply("log", a), out])


def is_inverse_power(node: Node) -> bool:
    """Whether it is x ** -n for a whole n that is compiled in."""
    exponent = node.args[1].attr if node.op == "pow" and node.args[1].op == "const" else 0.0
    return -(2**31) <= exponent < 0 and exponent.is_integer()


def _angle(out: Node, a: Node, b: Node) -> Sequence[Partial]:
    # Scaled, since the squares could leave the range.
    larger = apply("frozen", apply("maximum", apply("abs", a), apply("abs", b)))
    sine, cosine = a / larger, b / larger
    squared = sine * sine + cosine * cosine
    return Only(larger.ne(0), [1 / larger, cosine / squared]), Only(larger.ne(0), [1 / larger, -sine / squared])


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("add", lambda out, a, b: (1, 1)),
    "sub": Primitive("subtract", lambda out, a, b: (1, -1)),
    "mul": Primitive("multiply", _product),
    "times": Primitive("multiply", _product),  # See `graph.times`.
    "div": Primitive("divide", lambda out, a, b: (1 / b, [-1, out, 1 / b])),
    "quotient": Primitive("floor_divide"),
    # Python's %, for floats.
    "modulo": Primitive("remainder", lambda out, a, b: (1, -apply("floor", (a - out) / b + 0.5))),
    # The last 64 bits of the result. Compilers may assume that the plain forms never overflow.
    "wrapping_add": Primitive("add"),
    "wrapping_sub": Primitive("subtract"),
    "wrapping_mul": Primitive("multiply"),
    # Its first argument, with the derivatives of the second. Only symbolic derivatives see it.
    "with_slope_of": Primitive("positive", lambda out, value, slope: (None, 1)),
    "neg": Primitive("negative", lambda out, a: (-1,)),
    "abs": Primitive("abs", lambda out, a: (apply("sign", a),)),
    "sign": Primitive("sign"),
    "floor": Primitive("floor"),
    "ceil": Primitive("ceil"),
    "nearest": Primitive("round"),  # But a half rounds away from 0.
    "minimum": Primitive("minimum", _better(lambda a, b: a < b)),
    "maximum": Primitive("maximum", _better(lambda a, b: a > b)),
    "pow": Primitive("power", _power),
    "sqrt": Primitive("sqrt", lambda out, a: (Only(a.ne(0), [0.5, 1 / out]),)),
    "exp": Primitive("exp", lambda out, a: (out,)),
    "expm1": Primitive("expm1", lambda out, a: (apply("exp", a),)),
    "log": Primitive("log", lambda out, a: (1 / a,)),
    "log1p": Primitive("log1p", lambda out, a: (1 / (1 + a),)),
    "sin": Primitive("sin", lambda out, a: (apply("cos", a),)),
    "cos": Primitive("cos", lambda out, a: (-apply("sin", a),)),
    "tan": Primitive("tan", lambda out, a: (1 + out * out,)),
    "asin": Primitive("arcsin", lambda out, a: (1 / apply("sqrt", (1 - a) * (1 + a)),)),
    "acos": Primitive("arccos", lambda out, a: (-1 / apply("sqrt", (1 - a) * (1 + a)),)),
    "atan": Primitive("arctan", lambda out, a: (1 / (1 + a * a),)),
    "atan2": Primitive("arctan2", _angle),
    "sinh": Primitive("sinh", lambda out, a: (apply("cosh", a),)),
    "cosh": Primitive("cosh", lambda out, a: (apply("sinh", a),)),
    "tanh": Primitive("tanh", lambda out, a: (_sech_squared(a),)),
    "asinh": Primitive("arcsinh", lambda out, a: (_asinh_slope(a),)),
    "acosh": Primitive("arccosh", lambda out, a: ([1 / apply("sqrt", a - 1), 1 / apply("sqrt", a + 1)],)),
    "atanh": Primitive("arctanh", lambda out, a: (1 / ((1 - a) * (1 + a)),)),
    "lgamma": Primitive("gammaln", lambda out, a: (apply("polygamma", a, 0),)),
    # Its second argument, the order, is a constant.
    "polygamma": Primitive("polygamma", lambda out, a, order: (apply("polygamma", a, order + 1), None)),
    "erf": Primitive("erf", lambda out, a: (_erf_slope(a),)),
    "erfc": Primitive("erfc", lambda out, a: (-_erf_slope(a),)),
    "lt": Primitive("less"),
    "le": Primitive("less_equal"),
    "eq": Primitive("equal"),
    "ne": Primitive("not_equal"),
    "and": Primitive("logical_and"),
    "or": Primitive("logical_or"),
    "not": Primitive("logical_not"),
    "where": Primitive("where", lambda out, condition, a, b: (None, Only(condition), Only(~condition))),
    "cast": Primitive("astype", lambda out, a: (1,)),
    # Its argument, with no derivative: for a shift on which the result does not depend.
    "frozen": Primitive("positive"),
    "pinned": Primitive("positive", lambda out, a: (1,)),
    # Marks for derivatives, which no backend sees. See `coincidence.py`.
    "settled": Primitive("positive", lambda out, a: (1,)),
    "vanishing": Primitive("zeros_like", lambda out, a: (1,)),
    # Whether an index is one that a selection has chosen. See `chosen.py`.
    "chosen": Primitive("equal"),
    # Only attention has the rest. Integers wrap, and no divisor is 0 and no shift is out of range.
    "truncated_quotient": Primitive("div"),
    "remainder": Primitive("fmod"),
    "bitwise_and": Primitive("bitwise_and"),
    "bitwise_or": Primitive("bitwise_or"),
    "bitwise_xor": Primitive("bitwise_xor"),
    "shift_left": Primitive("left_shift"),
    "shift_right": Primitive("right_shift"),
    "round_to_float16": Primitive("reduce_precision", lambda out, a: (1,)),
    "round_to_bfloat16": Primitive("reduce_precision", lambda out, a: (1,)),
    # For 16-bit results, which need neither the last bits nor the slope's tails.
    "fast_tanh": Primitive("tanh", lambda out, a: (1 - out * out,)),
}
