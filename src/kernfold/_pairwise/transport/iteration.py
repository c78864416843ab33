"""Sinkhorn's iteration in the log domain, the same for every framework.

    f = -ε log Σ_j b exp((g - C) / ε),      g ← -ε log Σ_i a exp((f - C) / ε)

ε falls in stages from the spread of the costs, and large clouds go through those on a sample. An extrapolated g must
raise the dual objective a · f + b · g, or else it is dropped and the trust region shrinks.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.linalg.columns import dot
from kernfold._pairwise.transport.anderson import History
from kernfold._pairwise.transport.problem import Operands, Transport

# A stage ends at this error, and the next has an epsilon so many times smaller. Mass that is still on the wrong side of
# a gap between clusters would take many iterations to cross it later.
_STAGE_ERROR, _COOLING = 3e-3, 8
_RADIUS = 2.0  # of the first trust region, in units of epsilon
# An error within so many times its rounding gets so many more iterations.
_NEAR_ROUNDING, _PATIENCE = 16, 40
# A sample has one point in so many, and at least so many.
_THINNING, _LEAST_SAMPLE = 8, 1000
# Below so many pairs, an iteration on a sample saves nothing.
_SAMPLED_PAIRS = 2**24
# The most iterations of the two kinds that only have to give a start.
_MOST_AVERAGES, _MOST_ON_A_SAMPLE = 60, 500


class Solution(NamedTuple):
    f: AnyArray
    g: AnyArray
    value: AnyArray
    iterations: Any
    error: AnyArray  # the 1-norm by which the marginals miss, for a mass of 1
    rounding: AnyArray  # the part of that which allows for the potentials' rounding


class _State(NamedTuple):
    found: Solution
    running: AnyArray
    g: AnyArray  # the next to try
    epsilon: AnyArray
    last_g: AnyArray  # from which `found` came
    has_last: AnyArray  # at this epsilon
    history: History
    step: AnyArray  # how far `g` was extrapolated
    radius: AnyArray
    stalled: AnyArray


def solve(fixed: tuple[Transport, bool, bool], operands: Operands, tolerance: AnyArray, max_iter: int) -> Solution:
    """The weights must sum to 1. `fixed` also says whether the two clouds are one, and whether C is symmetric."""
    problem, is_one_cloud, is_symmetric = fixed
    a, b = operands.weights
    if not is_one_cloud:
        found = _multiscale(problem, operands, tolerance, max_iter)
    else:
        found = _averaged(problem, operands, tolerance, max_iter)
        # Nothing is known of the columns' marginal unless the cost is symmetric.
        found = found if is_symmetric else found._replace(error=found.error + np.inf)
        found = _annealed(problem, operands, found, operands.epsilon, tolerance, max_iter)
    shift = (dot(a, found.f) - dot(b, found.g)) / 2
    return found._replace(f=found.f - shift, g=found.g + shift)


def _begun(operands: Operands, g: AnyArray) -> Solution:
    zero = 0 * operands.epsilon
    return Solution(0 * operands.weights[0], g, zero, 0, zero + np.inf, zero)


def _measured(
    problem: Transport, operands: Operands, f: Any, g: Any, residual: AnyArray, epsilon: AnyArray, iterations: Any
) -> Solution:
    """g has just moved by `residual`, which mends the columns. The rows now miss by no more than those did."""
    xp, (a, b) = problem.framework.namespace, operands.weights
    error = abs(xp.exp(xp.log(b) - residual) - b).sum(axis=-2, keepdims=True)
    rounding = float(np.finfo(problem.framework.dtype(a)).eps) / 2 * (dot(a, abs(f)) + dot(b, abs(g))) / epsilon
    return Solution(f, g, dot(a, f) + dot(b, g), iterations, error + rounding, rounding)


def _averaged(problem: Transport, operands: Operands, tolerance: AnyArray, max_iter: int) -> Solution:
    """Between a cloud and itself f = g, and the mean of a potential and its softmin halves the error at any epsilon."""
    xp, epsilon = problem.framework.namespace, operands.epsilon
    logs = xp.log(operands.weights[0])

    def step(state: tuple[Solution, AnyArray]) -> tuple[Solution, AnyArray]:
        last, f = state
        g = problem.softmin(0, operands, logs, f, epsilon)
        # A softmin is right at points without weight too, where f lags.
        return _measured(problem, operands, f, g, (g - f) / epsilon, epsilon, last.iterations + 1)._replace(f=g), (
            f + g
        ) / 2

    def goes_on(state: tuple[Solution, AnyArray]) -> Any:
        found = state[0]
        is_far = found.error > xp.maximum(tolerance, 2 * found.rounding)
        return is_far.any() & (found.iterations < max_iter) & (found.iterations < _MOST_AVERAGES)

    zeros = 0 * operands.weights[0]
    return problem.framework.while_loop(goes_on, step, (_begun(operands, zeros), zeros))[0]


def _multiscale(problem: Transport, operands: Operands, tolerance: AnyArray, max_iter: int) -> Solution:
    xp, (a, b), epsilon = problem.framework.namespace, operands.weights, operands.epsilon
    lengths = a.shape[-2], b.shape[-2]
    is_large = math.prod(lengths) >= _SAMPLED_PAIRS and problem.softmins[0].ignores_order
    if not is_large:
        # With a negative epsilon, a softmin is about the greatest cost.
        least, most = (problem.softmin(0, operands, xp.log(b), 0 * b, each) for each in (epsilon, -epsilon))
        spread = xp.amax(xp.where(xp.isfinite(most - least), most - least, 0), axis=-2, keepdims=True)
        first = xp.maximum(epsilon, spread / _COOLING)
        return _annealed(problem, operands, _begun(operands, 0 * b), first, tolerance, max_iter)
    (i, few_a), (j, few_b) = (_sample(problem, each) for each in (a, b))
    taken = [fold.taken(each, i=i, j=j) for fold, each in zip(problem.softmins, operands.of_softmins, strict=True)]
    sample = Operands((few_a, few_b), epsilon, taken, ())
    # The sample differs from the whole by more than this.
    f = _multiscale(problem, sample, tolerance.clip(_STAGE_ERROR, None), _MOST_ON_A_SAMPLE).f
    across = operands._replace(of_softmins=[(), problem.softmins[1].taken(operands.of_softmins[1], i=i)])
    g = problem.softmin(1, across, xp.log(few_a), f, epsilon)
    # A sample may have no plan of finite cost where the whole has one.
    g = xp.where(xp.isfinite(g), g, 0)
    return _annealed(problem, operands, _begun(operands, g), epsilon, tolerance, max_iter)


def _sample(problem: Transport, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Rows that are drawn by their mean weight over the batch, one from each stratum, and their new weights."""
    framework, xp, length = problem.framework, problem.framework.namespace, weights.shape[-2]
    count, weights = max(length // _THINNING, _LEAST_SAMPLE), framework.gathered(weights)
    if count >= length:
        return framework.arange(length, weights), weights
    mean, strata = (
        weights.reshape(-1, length).mean(axis=0),
        framework.cast(framework.arange(count, weights), framework.dtype(weights)),
    )
    # The golden ratio keeps the draws out of step with any period in the points' order.
    ends = xp.cumsum(mean, 0)
    rows = xp.searchsorted(ends, (strata + strata * 0.618034 % 1) / count * ends[-1]).clip(0, length - 1)
    shares = xp.nan_to_num(weights[..., rows, :] / mean[rows][:, None]) + 1e-12
    return rows, shares / shares.sum(axis=-2, keepdims=True)


def _annealed(
    problem: Transport, operands: Operands, start: Solution, first: AnyArray, tolerance: AnyArray, max_iter: int
) -> Solution:
    """Iterate from the g of `start`, while epsilon falls from `first`. Each entry of the batch has its own stages."""
    framework, xp, (a, b), target = problem.framework, problem.framework.namespace, operands.weights, operands.epsilon
    log_a, log_b = xp.log(a), xp.log(b)

    def step(state: _State) -> _State:
        last, g, iterations = state.found, state.g, state.found.iterations + 1
        # Even a result that has not converged belongs to the epsilon that was asked for.
        epsilon = xp.where(state.running & (iterations < max_iter), state.epsilon, target)
        f = problem.softmin(0, operands, log_b, g, epsilon)
        image = problem.softmin(1, operands, log_a, f, epsilon)
        residual = (image - g) / epsilon
        new = _measured(problem, operands, f, image, residual, epsilon, iterations)

        gain = dot(a, f - last.f) + dot(b, g - state.last_g)
        is_dropped = (state.step > 0) & ~(gain >= -8 * new.rounding * epsilon) & (epsilon == state.epsilon)
        is_taken, is_final = state.running & ~is_dropped, epsilon == target
        is_near = new.error <= _NEAR_ROUNDING * new.rounding
        cools = is_taken & ~is_final & (is_near | (new.error <= tolerance.clip(_STAGE_ERROR, None)))
        # A start that is off by more than epsilon is mended sooner at a larger one.
        gap = dot(b, abs(image - g))
        warms = is_taken & (iterations == start.iterations + 1) & (gap > epsilon / 2)
        following = xp.where(warms, _COOLING * gap, xp.where(cools, xp.maximum(epsilon / _COOLING, target), epsilon))
        stalled = state.stalled + (is_final & is_near)
        is_over = (is_final & (new.error <= tolerance)) | (stalled > _PATIENCE) | ~xp.isfinite(new.value)

        has_last = is_taken & (following == epsilon)
        moved = (image - last.g) / epsilon
        change = residual - (last.g - state.last_g) / epsilon
        history = state.history.extended(framework, moved, change, has_last & state.has_last)
        grown = xp.where(has_last, xp.maximum(state.radius, 2 * state.step), _RADIUS)
        radius = xp.where(is_dropped, state.step / 4, xp.where(is_taken, grown, state.radius))
        extra = xp.nan_to_num(history.extrapolation(framework, residual, b))
        length = xp.amax(abs(extra), axis=-2, keepdims=True)

        found = Solution._make(
            now if now is iterations else xp.where(is_taken, now, then) for now, then in zip(new, last, strict=True)
        )
        # The potentials are smallest, and so rounded least, if they share the value equally.
        centred = found.g + (found.value / 2 - dot(b, found.g))
        return _State(
            found,
            state.running & ~(is_taken & is_over),
            centred + extra * (epsilon * radius / xp.maximum(length, radius)),
            following,
            xp.where(is_taken, g, state.last_g),
            has_last | is_dropped,
            history,
            xp.minimum(length, radius),
            radius,
            stalled,
        )

    zero, running = 0 * target, start.error > tolerance
    state = _State(
        start, running, start.g, first, start.g, zero > 0, History.empty(framework, b), zero, zero + _RADIUS, zero
    )
    return framework.while_loop(
        lambda state: state.running.any() & (state.found.iterations < max_iter), step, state
    ).found
