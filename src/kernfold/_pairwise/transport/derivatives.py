"""Derivatives from the conditions that a solution meets, so that no iteration is stored.

The value is the maximum of the dual objective, so its derivative is that objective's at fixed potentials. Those move so
as to keep the marginals, which is a linear system with the objective's Hessian:

    [ diag(π 1)   π          ] [ df ]
    [ πᵀ          diag(πᵀ 1) ] [ dg ]  =  -ε · (what the marginals' errors change by at fixed potentials)
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.linalg.columns import dot
from kernfold._pairwise.linalg.equation import Equation, Settings, default_max_iter
from kernfold._pairwise.transport.problem import Operands, Transport, mass_of


def value(problem: Transport, operands: Operands, known: AnyArray, f: AnyArray, g: AnyArray) -> AnyArray:
    operands = operands._replace(of_softmins=())
    return problem.framework.with_derivative(functools.partial(_dual, problem), known, operands, (f, g))


def potentials(problem: Transport, operands: Operands, f: AnyArray, g: AnyArray) -> tuple[AnyArray, AnyArray]:
    framework, operands = problem.framework, operands._replace(of_softmins=())
    both = framework.namespace.concatenate([f, g], -2)
    return _split(operands, framework.with_derivative(functools.partial(_newton_step, problem), both, operands, ()))


def _split(operands: Operands, both: AnyArray) -> tuple[AnyArray, AnyArray]:
    rows = operands.weights[0].shape[-2]
    return both[..., :rows, :], both[..., rows:, :]


def _dual(problem: Transport, moved: Operands, operands: Operands, _: AnyArray, known: Any) -> AnyArray:
    (a, b), (f, g) = moved.weights, potentials(problem, operands, *known)
    excess = dot(a, problem.sum(0, moved, f, g, b)) - mass_of(a) * mass_of(b)
    return dot(a, f) + dot(b, g) - moved.epsilon * excess


def _ratios(problem: Transport, operands: Operands, f: AnyArray, g: AnyArray) -> list[AnyArray]:
    """Each marginal of the plan over its weights."""
    return [problem.sum(side, operands, f, g, operands.weights[1 - side]) for side in range(2)]


def _newton_step(problem: Transport, moved: Operands, operands: Operands, both: AnyArray, _: Any) -> AnyArray:
    framework, xp, (a, b), (f, g) = (
        problem.framework,
        problem.framework.namespace,
        operands.weights,
        _split(operands, both),
    )
    rows, columns = _ratios(problem, operands, f, g)
    moved_rows, moved_columns = _ratios(problem, moved, f, g)
    df, dg = operands.epsilon * (1 - moved_rows / rows), operands.epsilon * (1 - moved_columns / columns)

    # With df eliminated and each row scaled by the root of its marginal, the matrix's eigenvalues lie in [0, 1].
    root = xp.where(b > 0, xp.where(b > 0, b, 1) ** 0.5, 0) * columns**0.5
    first, second = operands.of_sums
    matrix, eps = _Schur(problem, len(first)), float(np.finfo(framework.dtype(f)).eps)
    # Between clusters that exchange no mass, the potentials are free. The ridge picks those that move least.
    parameters = [a, b, operands.epsilon, f, g, rows, columns, root, *first, *second, 0 * operands.epsilon + 64 * eps]
    rhs = root * (dg - problem.sum(1, operands, f, g, a * df) / columns)
    found = framework.solve(
        Equation(framework, matrix, None), parameters, rhs, None, Settings(eps**0.6, default_max_iter(g), ())
    )
    # Going back and forth once more gives the points without weight their share.
    df = df - problem.sum(0, operands, f, g, root * found / columns) / rows
    dg = dg - problem.sum(1, operands, f, g, a * df) / columns
    shift = (dot(moved.weights[0], f) + dot(a, df) - dot(moved.weights[1], g) - dot(b, dg)) / (2 * mass_of(a))
    return xp.concatenate([df - shift, dg + shift], -2)


@dataclasses.dataclass(frozen=True)
class _Schur:
    """The Hessian's Schur complement, plus the projection on the constant shift, which changes no plan."""

    problem: Transport
    count: int  # of the operands of the first sum

    def __call__(self, parameters: Sequence[AnyArray], x: AnyArray) -> AnyArray:
        a, b, epsilon, f, g, rows, columns, root, *rest = parameters
        operands = Operands((a, b), epsilon, (), (rest[: self.count], rest[self.count :]))
        across = self.problem.sum(0, operands, f, g, root * x / columns) / rows
        back = self.problem.sum(1, operands, f, g, a * across) / columns
        return x + root * (dot(root, x) / dot(root, root) - back)
