"""Sinkhorn's iteration in the log domain, the same for every framework.

    f = -ε log Σ_j b exp((g - C) / ε),      g ← -ε log Σ_i a exp((f - C) / ε)

ε falls in stages from the spread of the costs, and large clouds go through those on a sample. An extrapolated g must
raise the dual objective a · f + b · g, or else it is dropped and the trust region shrinks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.linalg.columns import dot
from kernfold._pairwise.transport.anderson import History
from kernfold._pairwise.transport.problem import Operands, Transport
from kernfold._pairwise.transport.sampling import sample

# A stage ends at this error, and the next has an epsilon so many times smaller. Mass that is still on the wrong side of
# a gap between clusters would take many iterations to cross it later.
_STAGE_ERROR, _COOLING = 3e-3, 8
_RADIUS = 2.0  # of the first trust region, in units of epsilon
# An error within so many times its rounding gets so many more iterations.
_NEAR_ROUNDING, _PATIENCE = 8, 40
# Below so many pairs, an iteration on a sample saves nothing. Where launches take the time, it is the second.
_SAMPLED_PAIRS, _SAMPLED_LAUNCHES = 2**24, 2**31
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
    stalled: AnyArray  # the iterations that have been spent near the rounding error


class Setting(NamedTuple):
    """What is static in a solve."""

    problem: Transport
    is_one_cloud: bool
    is_symmetric: bool  # whether C is known to be
    is_launch_bound: bool  # whether each small operation is launched on a GPU from Python


def solve(
    setting: Setting, operands: Operands, points: Sequence[AnyArray], tolerance: AnyArray, max_iter: int
) -> Solution:
    """The weights must sum to 1."""
    problem, (a, b) = setting.problem, operands.weights
    if not setting.is_one_cloud:
        found = _multiscale(setting, operands, points, tolerance, max_iter)
    else:
        found = _averaged(problem, operands, tolerance, max_iter)
        # Nothing is known of the columns' marginal unless the cost is symmetric.
        found = found if setting.is_symmetric else found._replace(error=found.error + np.inf)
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
    rounding = 0.75 * float(np.finfo(problem.framework.dtype(a)).eps) * (dot(a, abs(f)) + dot(b, abs(g))) / epsilon
    return Solution(f, g, dot(a, f) + dot(b, g), iterations, error + rounding, rounding)


def _averaged(problem: Transport, operands: Operands, tolerance: AnyArray, max_iter: int) -> Solution:
    """Between a cloud and itself f = g, and a few steps part of the way to its softmin suffice at any epsilon."""
    xp, epsilon = problem.framework.namespace, operands.epsilon
    logs = xp.log(operands.weights[0])

    def step(state: tuple[Solution, AnyArray]) -> tuple[Solution, AnyArray]:
        last, f = state
        g = problem.softmin(0, operands, logs, f, epsilon)
        found = _measured(problem, operands, f, g, (g - f) / epsilon, epsilon, last.iterations + 1)
        # Half a step removes a smooth error, and a longer one a rough error.
        share = 0.5 + 0.35 * (last.iterations % 2)
        # A softmin is right at points without weight too, where f lags.
        return found._replace(f=g), f + share * (g - f)

    def goes_on(state: tuple[Solution, AnyArray]) -> Any:
        found = state[0]
        is_far = found.error > xp.maximum(tolerance, 1.5 * found.rounding)
        return is_far.any() & (found.iterations < max_iter) & (found.iterations < _MOST_AVERAGES)

    zeros = 0 * operands.weights[0]
    return problem.framework.while_loop(goes_on, step, (_begun(operands, zeros), zeros))[0]


def _multiscale(
    setting: Setting, operands: Operands, points: Sequence[AnyArray], tolerance: AnyArray, max_iter: int
) -> Solution:
    problem, (a, b), epsilon = setting.problem, operands.weights, operands.epsilon
    xp, least_pairs = problem.framework.namespace, _SAMPLED_LAUNCHES if setting.is_launch_bound else _SAMPLED_PAIRS
    if a.shape[-2] * b.shape[-2] < least_pairs or not problem.softmins[0].ignores_order:
        # With a negative epsilon, a softmin is about the greatest cost.
        least, most = (problem.softmin(0, operands, xp.log(b), 0 * b, each) for each in (epsilon, -epsilon))
        spread = xp.amax(xp.where(xp.isfinite(most - least) & (a > 0), most - least, 0), axis=-2, keepdims=True)
        first = xp.maximum(epsilon, spread / _COOLING)
        return _annealed(problem, operands, _begun(operands, 0 * b), first, tolerance, max_iter)
    (i, few_a), (j, few_b) = (sample(problem.framework, *each) for each in zip(points, (a, b), strict=True))
    taken = [fold.taken(each, i=i, j=j) for fold, each in zip(problem.softmins, operands.of_softmins, strict=True)]
    few = Operands((few_a, few_b), epsilon, taken, ())
    # The sample differs from the whole by about as much.
    coarse = tolerance.clip(0.5 * min(len(i), len(j)) ** -0.5, None)
    f = _multiscale(setting, few, [points[0][i], points[1][j]], coarse, _MOST_ON_A_SAMPLE).f
    across = operands._replace(of_softmins=[(), problem.softmins[1].taken(operands.of_softmins[1], i=i)])
    g = problem.softmin(1, across, xp.log(few_a), f, epsilon)
    # A sample may have no plan of finite cost where the whole has one.
    g = xp.where(xp.isfinite(g), g, 0)
    return _annealed(problem, operands, _begun(operands, g), epsilon, tolerance, max_iter)


def _annealed(
    problem: Transport, operands: Operands, start: Solution, first: AnyArray, tolerance: AnyArray, max_iter: int
) -> Solution:
    """Iterate from the g of `start`, while epsilon falls from `first`. Each entry of the batch has its own stages."""
    framework, xp, (a, b), target = problem.framework, problem.framework.namespace, operands.weights, operands.epsilon
    log_a, log_b, has_weight = xp.log(a), xp.log(b), b > 0

    def step(state: _State) -> _State:
        last, g, iterations = state.found, state.g, state.found.iterations + 1
        # Even a result that has not converged belongs to the epsilon that was asked for.
        epsilon = xp.where(state.running & (iterations < max_iter), state.epsilon, target)
        f = problem.softmin(0, operands, log_b, g, epsilon)
        image = problem.softmin(1, operands, log_a, f, epsilon)
        residual = (image - g) / epsilon
        new = _measured(problem, operands, f, image, residual, epsilon, iterations)

        gain = dot(a, f - last.f) + dot(b, g - state.last_g)
        is_dropped = (state.step > 0) & ~(gain >= -4 * new.rounding * epsilon) & (epsilon == state.epsilon)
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
        history = state.history.extended(framework, iterations, moved, change, b, has_last & state.has_last)
        grown = xp.where(has_last, xp.maximum(state.radius, 2 * state.step), _RADIUS)
        radius = xp.where(is_dropped, state.step / 4, xp.where(is_taken, grown, state.radius))
        extra = xp.nan_to_num(history.extrapolation(framework, residual, b)) * has_weight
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

    def goes_on(state: _State) -> Any:
        return state.running.any() & (state.found.iterations < max_iter)

    zero, running, history = 0 * target, start.error > tolerance, History.empty(framework, b)
    state = _State(start, running, start.g, first, start.g, zero > 0, history, zero, zero + _RADIUS, zero)
    return framework.while_loop(goes_on, step, state).found
