"""A transport problem, as its reductions and the arrays that they read. Vectors are columns, (..., N, 1).

    π = a ⊗ b · exp((f ⊕ g - C) / ε)

A side is 0 for the rows, which have x, a and f, and 1 for the columns, which have y, b and g.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.call import prepare
from kernfold._pairwise.formula.formula import Formula, fixed, primitive
from kernfold._pairwise.formula.tape import PreparedCall, Spec
from kernfold._pairwise.formula.variables import Param, Vi, Vj
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.linalg.open_fold import OpenFold


class Operands(NamedTuple):
    weights: tuple[AnyArray, AnyArray]
    epsilon: AnyArray  # (..., 1, 1)
    of_softmins: Sequence[Sequence[AnyArray]]  # for each side
    of_sums: Sequence[Sequence[AnyArray]]


class Transport(NamedTuple):
    softmins: tuple[OpenFold, ...]  # for each side
    sums: tuple[OpenFold, ...]

    @property
    def framework(self) -> Framework:
        return self.sums[0].framework

    def softmin(self, side: int, operands: Operands, logs: AnyArray, other: AnyArray, epsilon: AnyArray) -> AnyArray:
        """The potential that gives this side its marginal, from the other side's log-weights and potential."""
        found = self.softmins[side].run(operands.of_softmins[side], logs + other / epsilon, 1 / epsilon[..., 0])
        return -epsilon * whole(self.framework, found)

    def sum(self, side: int, operands: Operands, f: AnyArray, g: AnyArray, weights: AnyArray) -> AnyArray:
        """Σ exp((f ⊕ g - C) / ε) · weights, over the other side."""
        scale = 1 / operands.epsilon
        found = self.sums[side].run(operands.of_sums[side], f * scale, g * scale, scale[..., 0], weights)
        return whole(self.framework, found)


def whole(framework: Framework, column: AnyArray) -> AnyArray:
    """Devices share the pairs and the batch, but each holds all of a vector."""
    return framework.gathered(column, column.ndim - 2)


def mass_of(weights: AnyArray) -> AnyArray:
    return weights.sum(axis=-2, keepdims=True)


def density(logit: Formula) -> Formula:
    """π / (a ⊗ b). Only between two points without weight can it be too large for a float, and 0 · inf is NaN."""
    return primitive("minimum", logit, fixed(80.0)).exp()


def transport(
    cost: Formula, a: AnyArray, b: AnyArray, epsilon: AnyArray, outer: PreparedCall
) -> tuple[Transport, Operands]:
    def opened(formula: Formula, reduction: str, over: str, **bound: Any) -> tuple[OpenFold, Sequence[AnyArray]]:
        call = prepare(Spec(formula._term, reduction, over), bound, overrides=outer.overrides, beside=outer.variables)
        return OpenFold.of(call, list(bound)), call.operands

    # These stand in for what each run replaces.
    u, v, scale = map(outer.framework.detach, (a, b, epsilon[..., 0]))
    scaled, softmins, sums = cost * Param("scale"), [], []
    for over, variable, other in ("j", Vj, v), ("i", Vi, u):
        softmins.append(opened(variable("h") - scaled, "logsumexp", over, h=other, scale=scale))
        terms = density(Vi("u") + Vj("v") - scaled) * variable("w")
        sums.append(opened(terms, "sum", over, u=u, v=v, scale=scale, w=other))
    folds, operands = zip(*softmins, *sums, strict=True)
    return Transport(folds[:2], folds[2:]), Operands((a, b), epsilon, operands[:2], operands[2:])
