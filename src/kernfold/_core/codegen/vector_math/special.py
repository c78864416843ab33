"""The error functions, and the logarithm of the gamma function with its derivatives.

    lgamma(x + 1) = lgamma(x) + log x            lgamma(x) + lgamma(-x) = log(π / |x sin πx|)
    lgamma(x) ≈ (x - ½) log x - x + ½ log 2π + Σ B(2k) / (2k (2k - 1) x^(2k - 1))        Stirling's series

The gamma functions use no bits, so XLA can compute them too.
"""

from __future__ import annotations

import functools
import math
import operator
from fractions import Fraction

import numpy as np

from kernfold._core.codegen.vector_math import coefficients
from kernfold._core.codegen.vector_math.exponentials import gaussian
from kernfold._core.codegen.vector_math.floats import copysign, fma, odd_polynomial, polynomial
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

# From here on erfc rounds to 0.
_ERFC_END = {"float32": 10.1, "float64": 27.25}
_STIRLING_TERMS = {"float32": 3, "float64": 9}
_STIRLING_START = 8


def _tail(size: Node) -> Node:
    """erfc of a number that is not negative."""
    end = _ERFC_END[size.dtype]
    size = where(size > end, end, size)
    inverse = 1 / (size + 3)
    return gaussian(size, polynomial(fma(size, inverse, -0.5), coefficients.ERFC) * inverse, end)


def erfc(x: Node) -> Node:
    tail = _tail(apply("abs", x))
    return where(x < 0, 2 - tail, tail)


def erf(x: Node) -> Node:
    size = apply("abs", x)
    return where(size < 1, fma(x, polynomial(x * x, coefficients.ERF), x), copysign(1 - _tail(size), x))


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n)) / Fraction(n + 1) if n else Fraction(1)


def _nearest(x: Node) -> Node:
    below = apply("floor", x)
    return where(x - below > 0.5, below + 1, below)


def _sin_pi(x: Node) -> Node:
    """sin πx, for x within a half of 0."""
    return odd_polynomial(math.pi * x, coefficients.WIDE_SIN)


def lgamma(x: Node) -> Node:
    is_reflected = x <= -0.5
    z = where(is_reflected, -x, x)
    whole = _nearest(z)
    rest, is_large = z - whole, whole >= _STIRLING_START
    # Below Stirling's series, these factors lead from z to 2 + rest. So the zeros at 1 and 2 lose no digits.
    falling = functools.reduce(operator.mul, (where(whole >= k + 2, z - k, 1) for k in range(1, _STIRLING_START - 2)))
    factors = where(whole < 1, apply("abs", z * (1 + z)), where(is_large | (whole < 2), z, falling))
    logarithm, inverse = apply("log", factors), 1 / z
    small = fma(rest, polynomial(rest, coefficients.LGAMMA), where(whole < 2, -logarithm, logarithm))
    series = [float(_bernoulli(2 * k) / (2 * k * (2 * k - 1))) for k in range(1, _STIRLING_TERMS[x.dtype] + 1)]
    correction = fma(inverse, polynomial(inverse * inverse, series), (math.log(2 * math.pi) - 1) / 2)
    value = where(is_large, fma(z - 0.5, logarithm - 1, correction), small)
    reflected = math.log(math.pi) - apply("log", apply("abs", z * _sin_pi(rest))) - value
    # At -inf it is -inf, as in SciPy.
    return where(is_reflected, where(apply("abs", rest) > 0, reflected, where(x > -math.inf, math.inf, x)), value)


def polygamma(x: Node, order: Node) -> Node:
    """The derivative of lgamma of order + 1: Stirling's series some steps further on, and the steps back."""
    n, terms = int(order.attr), _STIRLING_TERMS[x.dtype] + 1
    z, steps = where(x < 0, 1 - x, x), _STIRLING_START + n
    inverse = 1 / (z + steps)
    # This is the Hurwitz zeta function of n + 1, without its first term.
    series = [_bernoulli(2 * k) * math.perm(2 * k + n - 1, 2 * k - 1) / math.factorial(2 * k) for k in range(1, terms)]
    value = fma(inverse, polynomial(inverse * inverse, [*map(float, series)]), 0.5) * graph.whole_power(inverse, n + 1)
    for step in reversed(range(steps)):
        value = value + graph.whole_power(1 / (z + step), n + 1)
    value = value + (graph.whole_power(inverse, n) / n if n else -apply("log", z + steps))
    value = value * float(math.factorial(n))

    # Each derivative of the cotangent is a polynomial in it.
    slopes = np.polynomial.Polynomial([0, math.pi])
    for _ in range(n):
        slopes = slopes.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    rest = x - _nearest(x)
    cotangent = _sin_pi(0.5 - apply("abs", rest)) / _sin_pi(rest)
    pole = polynomial(cotangent, slopes.coef.astype("float64").tolist())
    return where(x < 0, -value - pole, value if n % 2 else -value)
