"""What the functions are built from: polynomials, rounding, and the bits of a float."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, Operand, apply, where


class Format(NamedTuple):
    bits: str  # the integer type of the same width
    width: int
    mantissa: int
    bias: int

    @property
    def magic(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves that in the lowest bits."""
        return 1.5 * 2.0**self.mantissa


FORMATS = {"float32": Format("int32", 32, 23, 127), "float64": Format("int64", 64, 52, 1023)}
_LONGEST_CHAIN = 16


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    return apply("fma", a, b, c)


def exact_fma(a: Operand, b: Operand, c: Operand) -> Node:
    """A multiply-add that rounds once, even on a CPU that has no instruction for it."""
    return apply("exact_fma", a, b, c)


def polynomial(x: Node, coefficients: Sequence[float] | Mapping[str, Sequence[float]]) -> Node:
    """Horner's rule. The coefficients start at the lowest power, and may be given for each dtype."""
    *lower, highest = coefficients[x.dtype] if isinstance(coefficients, Mapping) else coefficients
    if len(lower) > _LONGEST_CHAIN:
        # The even and the odd powers make two chains, which a core runs side by side. The largest terms come last.
        first, second, *rest = *lower, highest
        return fma(fma(fma(polynomial(x * x, rest[1::2]), x, polynomial(x * x, rest[::2])), x, second), x, first)
    value = graph.const(highest, x.dtype)
    for coefficient in reversed(lower):
        value = fma(value, x, coefficient)
    return value


def odd_polynomial(x: Node, coefficients: Mapping[str, Sequence[float]]) -> Node:
    """x + x³ P(x²), whose leading term is exact."""
    return fma(x * (x * x), polynomial(x * x, coefficients), x)


def clamp(x: Node, low: float, high: float) -> Node:
    """NaN stays NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def copysign(size: Operand, sign: Node) -> Node:
    return apply("copysign", size, sign)


def bits_of(x: Node) -> Node:
    return apply("bitcast", x, dtype=FORMATS[x.dtype].bits)


def from_bits(bits: Node) -> Node:
    return apply("bitcast", bits, dtype=bits.dtype.replace("int", "float"))


def round_to_bfloat16(x: Node) -> Node:
    """Round a float32 to the nearest, and a tie to the even one."""
    bits = bits_of(x)
    raised = apply("wrapping_add", bits, apply("bitwise_and", apply("shift_right", bits, 16), 1) + 0x7FFF)
    return where(x.ne(x), math.nan, from_bits(apply("bitwise_and", raised, -0x10000)))


def pattern(number: float, dtype: str) -> int:
    return int(np.array(number, dtype).view(FORMATS[dtype].bits))


def or_library(is_ordinary: Node, value: Node, name: str, *args: Node) -> Node:
    """`value`, or in the rare lanes that are not ordinary, a call of this function of the C library."""
    return graph.make("or_library", (is_ordinary, value, *args), name, 1, value.dtype)


def modulo(a: Node, b: Node) -> Node:
    """Python's a % b, to the bit. It needs no division for each a."""
    limits, size, magic = np.finfo(a.dtype), apply("abs", b), FORMATS[a.dtype].magic
    # The quotient errs toward 0, so that taking its multiple away is exact.
    quotient = fma(a, (1 - 4 * float(limits.eps)) / b, magic) - magic
    limit = where((size >= float(limits.tiny)) & (size < math.inf), size * 2.0 ** (limits.nmant - 4), 0)
    rest = or_library(apply("abs", a) < limit, exact_fma(quotient, -b, a), "fmod", a, b)
    return where(rest * apply("sign", b) < 0, rest + b, rest)
