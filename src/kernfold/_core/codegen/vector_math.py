"""Elementary functions without branches or tables, for vector registers that have none built in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, Operand, apply, where


class _Format(NamedTuple):
    bits: str  # the integer type of the same width
    mantissa: int
    bias: int
    exp_degree: int
    log_terms: int


_FORMATS = {"float32": _Format("int32", 23, 127, 6, 5), "float64": _Format("int64", 52, 1023, 11, 11)}
# ln 2 in two parts. The first has few bits, so that its multiples are exact.
_LN2_HIGH = 2839 / 4096
_LN2_LOW = 3.1946184945309417e-05


def _fma(a: Operand, b: Operand, c: Operand) -> Node:
    return apply("fma", a, b, c)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    value = graph.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = _fma(value, x, coefficient)
    return value


def _exp_series(x: Node, rate: float = 1) -> list[float]:
    """A polynomial for exp(rate · x) where |rate · x| <= ln(2) / 2, exact at 0."""
    # Chebyshev's economization of (exp(x) - 1) / x: each term that is dropped is spread over the lower ones.
    radius = math.log(2) / 2
    series = [radius**power / math.factorial(power + 1) for power in range(16)]
    while len(series) > _FORMATS[x.dtype].exp_degree:
        chebyshev = np.polynomial.chebyshev.cheb2poly([0] * (len(series) - 1) + [1])
        series = list(series - series[-1] / chebyshev[-1] * chebyshev)[:-1]
    return [1.0, *(float(term) * rate * (rate / radius) ** power for power, term in enumerate(series))]


def _clamp(x: Node, low: float, high: float) -> Node:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _nearest_power(x: Node, offset: int = 0) -> tuple[Node, Node]:
    """The whole number n nearest to x, and 2 ** (n + offset), which is 0 or infinity at the ends of the range."""
    form = _FORMATS[x.dtype]
    # Adding this pushes the fraction out, and leaves the biased exponent in the lowest bits.
    magic = 1.5 * 2**form.mantissa + form.bias + offset
    shifted = x + magic
    exponent = apply("shl", apply("bitcast", shifted, dtype=form.bits), form.mantissa)
    return shifted - magic, apply("bitcast", exponent, dtype=x.dtype)


def _fast_exp2(x: Node) -> Node:
    bias = _FORMATS[x.dtype].bias
    x = _clamp(x, 1 - bias, bias + 2)
    whole, half_power = _nearest_power(x, -1)
    return _polynomial(x - whole, [2 * term for term in _exp_series(x, math.log(2))]) * half_power


def _exp(x: Node) -> Node:
    limit = float(_FORMATS[x.dtype].bias)
    x = _clamp(x, -limit, limit)
    whole, _ = _nearest_power(x * math.log2(math.e))
    rest = _fma(whole, -_LN2_LOW, _fma(whole, -_LN2_HIGH, x))
    # Two factors reach the subnormal numbers and the largest ones, which one cannot.
    half, first = _nearest_power(whole * 0.5)
    return _polynomial(rest, _exp_series(x)) * first * _nearest_power(whole - half)[1]


def _log(x: Node) -> Node:
    form = _FORMATS[x.dtype]
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = apply("bitcast", where(subnormal, x * 2.0**form.mantissa, x), dtype=form.bits)
    # x = 2 ** exponent * m, with m between sqrt(1/2) and sqrt(2).
    exponent = apply("shr", bits - int(np.array(math.sqrt(0.5), x.dtype).view(form.bits)), form.mantissa)
    excess = apply("bitcast", bits - apply("shl", exponent, form.mantissa), dtype=x.dtype) - 1
    whole = graph.cast(graph.cast(exponent, "int32"), x.dtype) - where(
        subnormal, graph.const(form.mantissa, x.dtype), 0
    )
    # log m = 2 atanh(s), and 2 s = excess - s * excess keeps the leading term exact.
    s = excess / (excess + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * power + 3) for power in range(form.log_terms - 1)])
    value = _fma(whole, _LN2_HIGH, _fma(whole, _LN2_LOW, _fma(s, series - excess, excess)))
    return where(x > 0, where(x < math.inf, value, x), where(x.eq(0), graph.const(-math.inf, x.dtype), math.nan))


def _log1p(x: Node) -> Node:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    return where(rounded.eq(1) | x.eq(math.inf), x, _log(rounded) * (x / (rounded - 1)))


def _expm1(x: Node) -> Node:
    return where(apply("abs", x) < math.log(2) / 2, x * _polynomial(x, _exp_series(x)[1:]), _exp(x) - 1)


def _tanh(x: Node) -> Node:
    decay = _expm1(-2 * apply("abs", x))
    return where(x < 0, decay, -decay) / (decay + 2)


def _or_library(is_ordinary: Node, value: Node, name: str, *args: Node) -> Node:
    """`value`, or in the rare lanes that are not ordinary, a call of this function of the C library."""
    return graph.make("or_library", (is_ordinary, value, *args), name, 1, value.dtype)


def modulo(a: Node, b: Node) -> Node:
    """Python's a % b, to the bit. It needs no division for each a."""
    limits, size = np.finfo(a.dtype), apply("abs", b)
    magic = 1.5 * 2**limits.nmant
    # The quotient errs toward 0, so that taking its multiple away is exact.
    quotient = _fma(a, (1 - 4 * float(limits.eps)) / b, magic) - magic
    limit = where((size >= float(limits.tiny)) & (size < math.inf), size * 2.0 ** (limits.nmant - 4), 0)
    rest = _or_library(apply("abs", a) < limit, apply("exact_fma", quotient, -b, a), "fmod", a, b)
    return where(rest * apply("sign", b) < 0, rest + b, rest)


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "fast_exp2": _fast_exp2,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
}
