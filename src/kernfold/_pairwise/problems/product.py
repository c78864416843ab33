"""A scaled product, whose running value neither overflows nor underflows.

    R = Π of the factors that are not 0 = mantissa · 2^exponent,      ∂R / ∂f[j] = R / f[j], scaled in the same way
    Π f = R · Z,      Z = Π of the factors that are 0

Z is 0 or 1, but it has derivatives. Newton's identities give them from the power sums p[r] = Σ f^r of those factors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, times, where
from kernfold._pairwise.passes.enclosures import Enclosure, either
from kernfold._pairwise.problems.folds import Fold, FoldTerm, Sum

# Exponents are multiples of this. A mantissa has about half of it, so float32 holds the product of two.
_STEP = 96
# The steps that bring any number of a dtype into a mantissa's range.
_LADDERS = {"float32": (_STEP,), "float64": (8 * _STEP, 4 * _STEP, 2 * _STEP, _STEP)}


def _rescaled(mantissa: Any, exponent: Any, step: int, choose: Callable[..., Any], size: Any) -> tuple[Any, Any]:
    """The same number, with a mantissa that is a step nearer to 1 if it was far. It serves nodes and arrays."""
    is_large, is_small = size > 2.0 ** (step - _STEP // 2), size < 2.0 ** (_STEP // 2 - step)
    return (
        choose(is_large, mantissa * 2.0**-step, choose(is_small, mantissa * 2.0**step, mantissa)),
        choose(is_large, exponent + step, choose(is_small, exponent - step, exponent)),
    )


def _frexp(number: Node) -> tuple[Node, Node]:
    exponent = graph.zeros(number)
    for step in _LADDERS[number.dtype]:
        number, exponent = _rescaled(number, exponent, step, where, apply("abs", number))
    return number, exponent


def _ldexp(mantissa: Node, exponent: Node) -> Node:
    """Past three of the longest steps, any mantissa has left the range."""
    ladder = _LADDERS[mantissa.dtype]
    for step in (ladder[0], ladder[0], *ladder):
        rises, falls = exponent >= step, exponent <= -step
        mantissa = where(rises, mantissa * 2.0**step, where(falls, mantissa * 2.0**-step, mantissa))
        exponent = where(rises, exponent - step, where(falls, exponent + step, exponent))
    return mantissa


class Product(Fold):
    """Terms and state are (mantissa, exponent, slope).

    The slope is 0, but has the derivatives of the whole number. Those may be in range even if the product is not.
    """

    def neutral(self, term: FoldTerm) -> FoldTerm:
        return [graph.const(value, term[0].dtype) for value in (1, 0, 0)]

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        mantissa, exponent, slope = state
        for term in terms:
            mantissa = mantissa * term[0]
            mantissa, exponent = _rescaled(mantissa, exponent + term[1], _STEP, where, apply("abs", mantissa))
        return [mantissa, exponent, slope]

    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        mantissa, exponent, _ = term
        return either([mantissa.unknown, mantissa.low.ne(1), mantissa.high.ne(1), exponent.magnitude.ne(0)])

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        # A factor of 1 gives even an empty row a term.
        widths = [(0, 0)] * (terms[0].ndim - 1) + [(0, 1)]
        mantissas, exponent = xp.pad(terms[0], widths, constant_values=1), terms[1].sum(axis=-1, keepdims=True)
        while (half := mantissas.shape[-1] // 2) > 0:
            paired = mantissas[..., :half] * mantissas[..., half : 2 * half]
            paired, steps = _rescaled(paired, xp.zeros_like(paired), _STEP, xp.where, abs(paired))
            mantissas = xp.concatenate([paired, mantissas[..., 2 * half :]], axis=-1)
            exponent = exponent + steps.sum(axis=-1, keepdims=True)
        return [mantissas, exponent, xp.zeros_like(exponent)]

    def tangents(self, term: FoldTerm, changes: Sequence[Node | None], state: FoldTerm) -> Sequence[Node | None]:
        others = state[0] / term[0]
        return [
            changes[0] and times(others, changes[0]),
            None,
            changes[2] and times(_ldexp(others, state[1] - term[1]), changes[2]),
        ]


def product(f: Node, keep: Node | None) -> Node:
    """The product over j of the factors that `keep` leaves."""
    f = f if keep is None else where(keep, f, 1)
    factor, zero = where(f.eq(0), 1, f), where(f.eq(0), apply("vanishing", f), 0)
    mantissa, exponent, slope = Product()(*_frexp(factor), apply("vanishing", factor))
    mantissa = apply("frozen", mantissa)
    rest = _ldexp(mantissa, exponent) + slope
    (count,) = Sum()(graph.cast(f.eq(0), "int32"))
    p1, p2, p3 = (Sum()(power)[0] for power in itertools.accumulate([zero] * 3, times))
    of_two = (times(p1, p1) - p2) * 0.5
    of_three = (times(of_two, p1) - times(p1, p2) + p3) * (1 / 3)
    # More zeros show only in the fourth derivative and those after it, which are NaN.
    of_more = times(times(times(p1, p1), times(p1, p1)), math.nan)
    zeros = where(count.eq(1), p1, where(count.eq(2), of_two, where(count.eq(3), of_three, of_more)))
    # Zero times a factor that is not finite is NaN.
    return where(count.eq(0), rest, mantissa * 0 + times(rest, zeros))
