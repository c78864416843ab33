"""`sinkhorn` and `sinkhorn_divergence`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kernfold._core import threads
from kernfold._core.runtime.arrays import AnyArray, ArrayLike
from kernfold._pairwise.formula.formula import Formula
from kernfold._pairwise.formula.variables import Param, Vi, Vj
from kernfold._pairwise.transport.clouds import Clouds, Cost
from kernfold._pairwise.transport.problem import density


class _Plan(NamedTuple):
    """The arrays of a plan."""

    x: Any
    y: Any
    a: AnyArray
    b: AnyArray
    f: AnyArray
    g: AnyArray
    epsilon: AnyArray


@dataclasses.dataclass(frozen=True, eq=False)
class SinkhornResult:
    """What `sinkhorn` found: the potentials `f` (..., M) and `g` (..., N), the `value` (...), and the `plan`.

    After so many `iterations`, the marginals miss by at most `error` (...), and `converged` (...) says whether that is
    within `atol`. It is a pytree in JAX.
    """

    f: Any
    g: Any
    value: Any
    iterations: Any
    error: Any
    converged: Any
    _cost: Cost = dataclasses.field(repr=False, metadata={"static": True})
    _plan: _Plan = dataclasses.field(repr=False)

    @property
    def plan(self) -> Formula:
        """The mass that point i sends to point j: a · b · exp((f + g - C) / epsilon)."""
        x, y, a, b, f, g, epsilon = self._plan
        logit = (Vi(f) + Vj(g) - self._cost(Vi(x), Vj(y))) * Param(1 / epsilon[..., 0])
        return density(logit) * Vi(a) * Vj(b)


@threads.once
def _register_with_jax() -> None:
    import jax

    jax.tree_util.register_dataclass(SinkhornResult)


def sinkhorn(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    epsilon: Any,
    cost: Cost | None = None,
    atol: float = 1e-3,
    max_iter: int | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> SinkhornResult:
    """Find the plan π with the marginals a and b that minimizes ⟨π, C⟩ + epsilon · KL(π ‖ a ⊗ b), without storing it.

    It returns a `SinkhornResult` even if it has not converged. Its `value`, `f`, `g` and `plan` are differentiable.

    Parameters
    ----------
    x, y : arrays (..., M, D) and (..., N, D)
        The points. Leading axes are a batch, and broadcast.
    a, b : arrays (..., M) and (..., N), optional
        Weights with equal sums, none of them negative. By default they are 1 / M and 1 / N.
    epsilon : a number or a 0-d array
        The strength of the entropy, in the units of the cost.
    cost : function, optional
        From `Vi(x)` and `Vj(y)` to a formula of width 1. By default it is `sqdist`.
    atol, max_iter : float and int
        It stops when the marginals miss by `atol` in the 1-norm, or after `max_iter` iterations: by default 10,000.

    Examples
    --------
    >>> import kernfold as kf
    >>> result = kf.sinkhorn([0.0, 1.0], [3.0, 2.0], epsilon=0.1)
    >>> result.plan.evaluate()[..., 0].round(2).tolist(), round(float(result.value), 2)
    ([[0.0, 0.5], [0.5, 0.0]], 4.07)
    """
    clouds = Clouds(x, y, a, b, epsilon, cost, atol, max_iter, backend, config)
    value, found, differentiable = clouds.solve(0, 1)
    f, g = differentiable()
    if "jax" in sys.modules:
        _register_with_jax()
    return SinkhornResult(
        clouds.restored(f)[..., 0],
        clouds.restored(g)[..., 0],
        clouds.restored(value)[..., 0, 0],
        found.iterations,
        (found.error * clouds.mass)[..., 0, 0],
        (found.error <= clouds.tolerance)[..., 0, 0],
        clouds.cost,
        _Plan._make([*clouds.points, *clouds.weights, f, g, clouds.epsilon]),
    )


def sinkhorn_divergence(
    x: ArrayLike,
    y: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    epsilon: Any,
    cost: Cost | None = None,
    atol: float = 1e-3,
    max_iter: int | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, which is (...), where OT is the `value` of `sinkhorn`.

    It is 0 between equal clouds, and its gradients store no iterations. If it does not converge, it raises
    `ConvergenceError`. Under `jit` or `vmap`, the entries that failed are NaN instead.

    >>> import kernfold as kf
    >>> round(float(kf.sinkhorn_divergence([0.0, 1.0], [3.0, 2.0], epsilon=0.1)), 2)
    4.0
    """
    clouds = Clouds(x, y, a, b, epsilon, cost, atol, max_iter, backend, config)
    total = clouds.superimpose()
    for sides, share in ((0, 1), 1.0), ((0, 0), -0.5), ((1, 1), -0.5):
        value, found, _ = clouds.solve(*sides)
        converged = found.error <= clouds.tolerance
        if clouds.framework.has_failed(converged):
            raise clouds.failure(sides, found)
        # As a factor, NaN reaches the gradients too.
        total = total + value * clouds.framework.namespace.where(converged, 0 * clouds.mass + share, np.nan)
    return clouds.restored(total)[..., 0, 0]
