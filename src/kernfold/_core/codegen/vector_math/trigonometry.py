"""The trigonometric functions and their inverses.

An angle loses its nearest multiple of π / 2, or of π, by Cody and Waite's method: π is a sum of a few floats, and a
fused multiply-add takes away the multiple of each.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from kernfold._core.codegen.vector_math import coefficients
from kernfold._core.codegen.vector_math.floats import (
    FORMATS,
    bits_of,
    copysign,
    exact_fma,
    fma,
    from_bits,
    odd_polynomial,
    or_library,
    polynomial,
)
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")
# Up to these angles, the multiple that is found is near enough for the polynomials.
_LARGEST = {"float32": 2.0**20, "float64": 2.0**45}
_MOST_HALF_TURNS = {"float32": 2**18, "float64": 2**44}


def _without(x: Node, count: Node, unit: Fraction, parts: int) -> Node:
    """x - count · unit."""
    for _ in range(parts):
        part = float(np.array(float(unit), x.dtype))
        x, unit = exact_fma(count, -part, x), unit - Fraction(part)
    return x


def _negated_by_bit(value: Node, shifted: Node, bit: int) -> Node:
    """-value where this bit of `shifted` is set."""
    low = apply("shift_right", bits_of(shifted), bit) if bit else bits_of(shifted)
    # Either flips the sign. A GPU has one instruction for a shift and a sum, and one for a mask and an xor.
    flip = "bitwise_xor" if bit else "wrapping_add"
    return from_bits(apply(flip, bits_of(value), apply("shift_left", low, FORMATS[value.dtype].width - 1)))


def _quadrant(x: Node, ahead: int = 0) -> tuple[Node, Node, Node, Node]:
    """For x = n π / 2 + r: a float with n + ahead in its lowest bits, whether that is even, sin r and cos r."""
    magic = FORMATS[x.dtype].magic + ahead
    shifted = fma(x, 2 / math.pi, magic)
    rest = _without(x, shifted - magic, _PI / 2, 3)
    cosine = polynomial(rest * rest, [1, *coefficients.COS[x.dtype]])
    return shifted, apply("bitwise_and", bits_of(shifted), 1).eq(0), odd_polynomial(rest, coefficients.SIN), cosine


def _is_ordinary(x: Node) -> Node:
    # NaN needs no library.
    return ~(apply("abs", x) > _LARGEST[x.dtype])


def _sine(x: Node, quarter_turns: int) -> Node:
    shifted, is_even, sine, cosine = _quadrant(x, quarter_turns)
    return _negated_by_bit(where(is_even, sine, cosine), shifted, 1)


def _tangent(x: Node) -> Node:
    _, is_even, sine, cosine = _quadrant(x)
    return apply("fast_div", where(is_even, sine, -cosine), where(is_even, cosine, sine))


def sin(x: Node) -> Node:
    # The reduction would turn -0 into 0.
    return or_library(_is_ordinary(x), where(x.eq(0), x, _sine(x, 0)), "sin", x)


def cos(x: Node) -> Node:
    return or_library(_is_ordinary(x), _sine(x, 1), "cos", x)


def tan(x: Node) -> Node:
    return or_library(_is_ordinary(x), where(x.eq(0), x, _tangent(x)), "tan", x)


def _half_turns(x: Node, parts: int, has_half: bool = False) -> tuple[Node, Node]:
    """For |x| = n π + r, or (n - 1/2) π + r: a float with n in its lowest bits, and r."""
    form, size = FORMATS[x.dtype], apply("abs", x)
    # The count is rounded at the very top of the range, so that a large one overflows and makes NaN at no cost.
    scale, start = 2.0 ** (form.bias - form.mantissa), 2.0 ** (form.mantissa + 1) - _MOST_HALF_TURNS[x.dtype]
    if has_half:
        shifted = apply("upward_fma", size, scale / math.pi, start * scale, scale)
    else:
        shifted = fma(size, scale / math.pi, start * scale)
    count = fma(shifted, 1 / scale, -start)
    return shifted, _without(size, count - 0.5 if has_half else count, _PI, parts)


def fast_sin(x: Node, parts: int = 3) -> Node:
    """With π in 2 parts, only the absolute error is small where x is within 10⁻⁷ · |x| of another zero than 0."""
    shifted, rest = _half_turns(x, parts)
    value = _negated_by_bit(odd_polynomial(rest, coefficients.WIDE_SIN), shifted, 0)
    return _negated_by_bit(value, x, FORMATS[x.dtype].width - 1)


def fast_cos(x: Node, parts: int = 3) -> Node:
    shifted, rest = _half_turns(x, parts, has_half=True)
    return _negated_by_bit(odd_polynomial(rest, coefficients.WIDE_SIN), shifted, 0)


def fast_tan(x: Node) -> Node:
    return where(_is_ordinary(x), _tangent(x), math.nan)


def _arc(x: Node) -> tuple[Node, Node]:
    """Whether |x| is above a half, and then asin(√((1 - |x|) / 2)), or else asin(x)."""
    is_steep, gap = apply("abs", x) > 0.5, fma(apply("abs", x), -0.5, 0.5)
    sine, square = where(is_steep, apply("fast_sqrt", gap), x), where(is_steep, gap, x * x)
    return is_steep, fma(sine * square, polynomial(square, coefficients.ASIN), sine)


def asin(x: Node) -> Node:
    is_steep, arc = _arc(x)
    return where(is_steep, copysign(fma(arc, -2, math.pi / 2), x), arc)


def acos(x: Node) -> Node:
    is_steep, arc = _arc(x)
    return where(is_steep, where(x < 0, fma(arc, -2, math.pi), 2 * arc), math.pi / 2 - arc)


def atan(x: Node) -> Node:
    size = apply("abs", x)
    arc = odd_polynomial(where(size > 1, apply("fast_div", 1, size), size), coefficients.ATAN)
    return copysign(where(size > 1, math.pi / 2 - arc, arc), x)


def atan2(y: Node, x: Node) -> Node:
    height, width = apply("abs", y), apply("abs", x)
    is_steep = height > width
    slope = apply("fast_div", where(is_steep, width, height), where(is_steep, height, width))
    # Two zeros or two infinities have no quotient.
    slope = where(height.eq(width), where(width.eq(0), graph.const(0, x.dtype), 1), slope)
    arc = odd_polynomial(slope, coefficients.ATAN)
    arc = where(is_steep, math.pi / 2 - arc, arc)
    return copysign(where(bits_of(x) < 0, math.pi - arc, arc), y)
