"""Exponentials, logarithms, powers and the hyperbolic functions.

exp(x) = 2^n exp(x - n ln 2)        log(2^n m) = n ln 2 + 2 atanh((m - 1) / (m + 1)), for m from √½ to √2
"""

from __future__ import annotations

import math

import numpy as np

from kernfold._core.codegen.vector_math import coefficients
from kernfold._core.codegen.vector_math.floats import (
    FORMATS,
    bits_of,
    clamp,
    copysign,
    exact_fma,
    fma,
    from_bits,
    odd_polynomial,
    pattern,
    polynomial,
)
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, cast, where

# ln 2 in two parts. The first has few bits, so that its multiples are exact.
_LN2_HIGH = 2839 / 4096
_LN2_LOW = 3.1946184945309417e-05
# What float64 loses of 2 / 3.
_TWO_THIRDS_LOW = 2.0**-53 / 3
_MAX_FAST_EXPONENT = 8


def _power_of_2(shifted: Node) -> Node:
    """The float whose biased exponent is in the lowest bits of `shifted`."""
    return from_bits(apply("shift_left", bits_of(shifted), FORMATS[shifted.dtype].mantissa))


def _nearest_power(x: Node, offset: int = 0, rate: float = 1) -> tuple[Node, Node]:
    """The whole number n nearest to rate · x, and 2 ** (n + offset), which is 0 or infinity at the range's ends."""
    magic = FORMATS[x.dtype].magic + FORMATS[x.dtype].bias + offset
    shifted = x + magic if rate == 1 else fma(x, rate, magic)
    return shifted - magic, _power_of_2(shifted)


def fast_exp2(x: Node) -> Node:
    bias = FORMATS[x.dtype].bias
    x = clamp(x, 1 - bias, bias + 2)
    whole, half_power = _nearest_power(x, -1)
    return polynomial(x - whole, [2, *(2 * term for term in coefficients.EXP2[x.dtype])]) * half_power


def decay(x: Node) -> Node:
    """exp of a number that is not positive, with tiny results flushed to 0."""
    least = -FORMATS[x.dtype].bias * math.log(2)
    x = where(x < least, least, x)
    whole, factor = _nearest_power(x, rate=math.log2(math.e))
    return polynomial(fma(x, math.log2(math.e), -whole), [1, *coefficients.EXP2[x.dtype]]) * factor


def exp(x: Node, low: Node | None = None, offset: int = 0) -> Node:
    """exp(x + low) · 2 ** offset, where `low` is what x lost to rounding."""
    limit = float(FORMATS[x.dtype].bias)
    x = clamp(x, -limit, limit)
    whole, _ = _nearest_power(x, rate=math.log2(math.e))
    first = fma(whole, -_LN2_HIGH, x)
    if low is None:
        rest = fma(whole, -_LN2_LOW, first)
        value = polynomial(rest, [1, 1, *coefficients.EXP[x.dtype]])
    else:
        second = fma(whole, -_LN2_LOW, low)
        rest = first + second
        value = 1 + (rest + fma(rest * rest, polynomial(rest, coefficients.EXP), (first - rest) + second))
    # Two factors reach the subnormal numbers and the largest ones, which one cannot.
    half, factor = _nearest_power(whole, rate=0.5)
    return value * factor * _nearest_power(whole - half, offset)[1]


def gaussian(x: Node, factor: Node, end: float) -> Node:
    """factor · exp(-x²), for x from 0 to `end`, where it is 0. x² is not rounded, since exp would magnify that."""
    # Raised by this, the power of 2 is a normal number until it is 0.
    offset = round(end**2 * math.log2(math.e)) - FORMATS[x.dtype].bias
    whole, raised = _nearest_power(x * x, offset, rate=-math.log2(math.e))
    rest = fma(whole, -_LN2_LOW, exact_fma(-x, x, whole * -_LN2_HIGH))
    return polynomial(rest, [term * 2.0**-offset for term in (1, 1, *coefficients.EXP[x.dtype])]) * factor * raised


def expm1(x: Node) -> Node:
    return where(apply("abs", x) < math.log(2) / 2, fma(x * x, polynomial(x, coefficients.EXP), x), exp(x) - 1)


def _biased_exponent(x: Node) -> Node:
    """The bits of the power of 2 that is nearest to |x| by ratio."""
    raised = apply("wrapping_add", bits_of(x), pattern(1, x.dtype) - pattern(math.sqrt(0.5), x.dtype))
    return apply("bitwise_and", raised, pattern(math.inf, x.dtype))


def _exponent(power: Node, dtype: str) -> Node:
    """n, from the bits of 2 ** n. It takes no conversion, which AVX2 lacks in 64 bits."""
    form = FORMATS[dtype]
    start = 2.0**form.mantissa
    return from_bits(apply("shift_right", power, form.mantissa) + pattern(start, dtype)) - (start + form.bias)


def _split(x: Node) -> tuple[Node, Node]:
    """n and m, with x = 2 ** n · m and m from √½ to √2. x is positive and finite."""
    form, subnormal = FORMATS[x.dtype], x < float(np.finfo(x.dtype).tiny)
    x = where(subnormal, x * 2.0**form.mantissa, x)
    power = _biased_exponent(x)
    m = from_bits(apply("wrapping_sub", bits_of(x), power - pattern(1, x.dtype)))
    return _exponent(power, x.dtype) - where(subnormal, graph.const(form.mantissa, x.dtype), 0), m


def _or_at_the_ends(x: Node, logarithm: Node) -> Node:
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.eq(0), graph.const(-math.inf, x.dtype), math.nan))


def log(x: Node) -> Node:
    whole, m = _split(x)
    # 2s = excess - s · excess keeps the leading term exact.
    excess = m - 1
    s = excess / (m + 1)
    series = fma(s * s, polynomial(s * s, coefficients.LOG), -excess)
    return _or_at_the_ends(x, fma(whole, _LN2_HIGH, fma(whole, _LN2_LOW, fma(s, series, excess))))


def log1p(x: Node) -> Node:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    return where(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def _two_sum(larger: Node, smaller: Node) -> tuple[Node, Node]:
    rounded = larger + smaller
    return rounded, (larger - rounded) + smaller


def _two_product(a: Node, b: Node | float) -> tuple[Node, Node]:
    return a * b, exact_fma(a, b, -(a * b))


def _long_log(x: Node) -> tuple[Node, Node]:
    """The logarithm of a float64 to about 65 bits, as a sum of two."""
    whole, m = _split(x)
    divisor = m + 1
    inverse = 1 / divisor
    s = (m - 1) * inverse
    s_low = fma(-s, m - (divisor - 1), exact_fma(-s, divisor, m - 1)) * inverse
    square, square_low = _two_product(s, s)
    cube, cube_low = _two_product(s, square)
    third, low = _two_product(cube, 2 / 3)
    low = fma(fma(s, square_low, cube_low), 2 / 3, fma(whole, _LN2_LOW, low))
    low = fma(s_low, fma(square, 2, 2), low)
    low = fma(cube, fma(square, polynomial(square, coefficients.LONG_LOG), _TWO_THIRDS_LOW), low)
    high, first_loss = _two_sum(whole * _LN2_HIGH, 2 * s)
    high, second_loss = _two_sum(high, third)
    return _two_sum(high, low + (first_loss + second_loss))


def power(a: Node, b: Node) -> Node:
    """C's pow. The logarithm needs more digits than the result, since exp turns its error into a relative one."""
    size = apply("abs", a)
    if a.dtype == "float32":
        value = cast(exp(cast(b, "float64") * log(cast(size, "float64"))), a.dtype)
    else:
        high, low = _long_log(size)
        exponent, lost = _two_product(b, _or_at_the_ends(size, high))
        value = exp(exponent, where(apply("abs", exponent) < 1000, fma(b, low, lost), 0))
    is_whole, is_even = apply("floor", b).eq(b), (2 * apply("floor", b * 0.5)).eq(b)
    value = where(is_whole & ~is_even, copysign(value, a), value)
    value = where(~is_whole & (a < 0) & (a > -math.inf), math.nan, value)
    return where(b.eq(0) | a.eq(1) | (size.eq(1) & is_even), 1, value)


def fast_pow(a: Node, b: Node) -> Node:
    """2 ** (b n + b log2 m), for a = 2 ** n · m. The first product is exact, so the error does not grow with a.

    It does grow with b, so a large b gives NaN.
    """
    b = where(apply("abs", b) <= _MAX_FAST_EXPONENT, b, math.nan)
    form = FORMATS[a.dtype]
    two_to_n = bits_of(apply("fast_minimum", from_bits(_biased_exponent(a)), 2.0 ** (form.bias - 1)))
    n, m = _exponent(two_to_n, a.dtype), a * from_bits((2 * form.bias << form.mantissa) - two_to_n)
    # What the whole part leaves of a huge exponent makes the other factor overflow or vanish.
    magic, limit = form.magic + form.bias, form.bias - 7
    shifted = apply("fast_minimum", apply("fast_maximum", fma(b, n, magic), magic - limit), magic + limit)
    rest = fma(b, apply("log2_near_1", m), exact_fma(b, n, magic - shifted))
    return apply("fast_exp2", rest) * _power_of_2(shifted)


def log2_near_1(m: Node) -> Node:
    """It is right at 0 and from √½ to √2, and elsewhere NaN."""
    s = (m - 1) / (m + 1)
    # The NaN has every bit set, so a mask takes the place of a blend.
    outside = where(m.eq(0), pattern(-math.inf, m.dtype), graph.const(-1, FORMATS[m.dtype].bits))
    return fma(s, polynomial(s * s, coefficients.LOG2), from_bits(where(s * s < 0.0295, 0, outside)))


def sinh(x: Node) -> Node:
    half = exp(apply("abs", x), offset=-1)
    return where(apply("abs", x) < 1, odd_polynomial(x, coefficients.SINH), copysign(half - 0.25 / half, x))


def cosh(x: Node) -> Node:
    half = exp(apply("abs", x), offset=-1)
    return half + 0.25 / half


def tanh(x: Node) -> Node:
    decay = expm1(-2 * apply("abs", x))
    return copysign(decay / (decay + 2), x)


def _log_of_a_root(size: Node, excess: Node) -> Node:
    """log(1 + excess), which for a large size is log(2 · size). The square in `excess` may then have overflowed."""
    is_large = size > 2.0 ** (FORMATS[size.dtype].mantissa + 1)
    return log1p(where(is_large, size, excess)) + where(is_large, graph.const(math.log(2), size.dtype), 0)


def asinh(x: Node) -> Node:
    size = apply("abs", x)
    return copysign(_log_of_a_root(size, fma(size, size / (1 + apply("sqrt", fma(x, x, 1))), size)), x)


def acosh(x: Node) -> Node:
    return where(x < 1, math.nan, _log_of_a_root(x, (x - 1) + apply("sqrt", (x - 1) * (x + 1))))


def atanh(x: Node) -> Node:
    size = apply("abs", x)
    return copysign(0.5 * log1p(2 * size / (1 - size)), x)
