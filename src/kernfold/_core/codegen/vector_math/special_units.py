"""The `fast_` forms in float32 for a GPU's special function units, where a sum's time is that of its instructions.

The units give 2 ** x, log2 x, 1 / x and 1 / √x. Their `flushing_` forms take subnormal numbers for 0, and are shorter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from kernfold._core.codegen.vector_math import coefficients, trigonometry
from kernfold._core.codegen.vector_math.floats import FORMATS, copysign, fma, polynomial
from kernfold._core.ir.graph import Node, apply, where


def _log(x: Node, excess: Node, log2: str = "flushing_log2") -> Node:
    """log x, given x - 1. The unit has a small absolute error, which near 1 would be a large relative one."""
    far = apply(log2, x)
    near = excess * polynomial(excess, [1, *coefficients.LOG1P[x.dtype]])
    return where(apply("abs", far) < 0.37, near, far * math.log(2))


def _log1p(x: Node) -> Node:
    return _log(1 + x, x)


def _expm1(x: Node) -> Node:
    magic = FORMATS[x.dtype].magic
    whole = fma(x, math.log2(math.e), magic) - magic
    rest, power = fma(whole, -math.log(2), x), apply("fast_exp2", whole)
    return fma(power, fma(rest * rest, polynomial(rest, coefficients.EXP), rest), power - 1)


def _sinh(x: Node) -> Node:
    excess = _expm1(apply("abs", x))
    return fma(excess, apply("flushing_inverse", excess + 1), excess) * copysign(0.5, x)


def _asinh(x: Node) -> Node:
    # As a product, the root of a square that has overflowed is NaN.
    divisor = fma(fma(x, x, 1), apply("flushing_rsqrt", fma(x, x, 1)), 1)
    return copysign(_log1p(fma(x * x, apply("flushing_inverse", divisor), apply("abs", x))), x)


def _acosh(x: Node) -> Node:
    square = (x - 1) * (apply("abs", x) + 1)
    # The tiny term keeps the root of 0 from being NaN.
    return _log1p(fma(square, apply("flushing_rsqrt", square + 2.0**-100), x - 1))


def _atanh(x: Node) -> Node:
    size = apply("abs", x)
    return _log1p(apply("fast_div", size, fma(size, -0.5, 0.5))) * copysign(0.5, x)


FORMS: dict[str, Callable[[Node], Node]] = {
    "fast_sin": functools.partial(trigonometry.fast_sin, parts=2),
    "fast_cos": functools.partial(trigonometry.fast_cos, parts=2),
    "fast_log": lambda x: _log(x, x - 1, "fast_log2"),
    "flushing_log": lambda x: _log(x, x - 1),
    "fast_log1p": _log1p,
    "fast_expm1": _expm1,
    "fast_sinh": _sinh,
    "fast_asinh": _asinh,
    "fast_acosh": _acosh,
    "fast_atanh": _atanh,
}
