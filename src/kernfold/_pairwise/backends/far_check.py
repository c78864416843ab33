"""Estimating an approximate sum's error over all rows, from a sample of exact ones.

    ‖error‖² ≈ Σ_s error[s]² / (S · chance[s])          the Horvitz-Thompson estimator

A few rows can hold most of the error, and a uniform sample would miss them. So a row's chance also grows with its
result, with the factors that multiply its far field, and with how few points share its leaf.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kernfold._core.runtime.arrays import Arrays
from kernfold._pairwise.backends.far_tree import Tree
from kernfold._pairwise.template.radix_tree import FIRST, LAST

ROWS = 512
# The estimate is itself uncertain, so it counts so many times. That of a total counts with so many standard errors.
_SAFETY, _DEVIATIONS = 2, 3
# If one sampled row holds all the error, it counts so many times, since a worse row is then likely to have been missed.
_SAFETY_OF_ONE_ROW = 10
_GOLDEN = (math.sqrt(5) - 1) / 2
_TINY, _TICKETS = 1e-300, 2.0**48


def _shares(squares: Any) -> Any:
    """Each row's share of the columns' totals."""
    return (squares / (squares.sum(0) + _TINY)).sum(1) / squares.shape[1]


def _coherence(xp: Any, factors: Any) -> Any:
    """It is 1 if some factor is the same in neighbouring rows, and 1 / sqrt(M / S) if all their signs are random."""
    run = len(factors) // ROWS
    sums = factors[: run * ROWS].reshape(ROWS, run, -1).sum(1)
    return xp.sqrt(((sums * sums).sum(0) / (run * (factors * factors).sum(0) + _TINY)).max())


def error(
    arrays: Arrays,
    results: Sequence[Any],
    summed: Sequence[int],
    row_factors: Any,
    tree: Tree,
    exact: Callable[[Any], Sequence[Any]],
) -> Any:
    """The greatest relative error of any component, or of the total of a `summed` result's, with a margin.

    `exact` gives the results of some rows (S, 1).
    """
    xp = arrays.namespace

    def wide(tables: Sequence[Any]) -> Any:
        return arrays.cast(xp.concatenate(tables, 1), "float64")

    # Each column is scaled to at most 1, so that no square overflows or underflows.
    values, factors = wide(results), wide([row_factors])
    unit = xp.amax(abs(values), 0) + _TINY
    values, factors = values / unit, factors / (xp.amax(abs(factors), 0) + _TINY)
    crowding = wide([arrays.take((tree.cells[:, LAST] - tree.cells[:, FIRST])[:, None], 2 * tree.leaves[:, 0])])
    chances = 1 / len(values) + _shares(values * values) + _shares(factors * factors) / 2 + _shares(1 / crowding) / 2
    is_finite = chances.sum() < math.inf
    # A running sum of integers has the same bits in every run.
    tickets = arrays.cast(xp.where(is_finite, chances * _TICKETS, 1), "int64")
    reached = xp.cumsum(tickets, 0)
    stretch = arrays.cast(reached[-1], "float64") / ROWS

    # One row from each of S equal stretches of chance, at irregular places so that no grid of points falls in step.
    turns = arrays.cast(arrays.arange(ROWS, values), "float64")
    places = xp.searchsorted(reached, arrays.cast((turns + (turns * _GOLDEN + 0.5) % 1) * stretch, "int64"))
    errors = values[places] - wide(exact(arrays.cast(places, "int32")[:, None])) / unit
    represented = (stretch / tickets[places])[:, None]

    squares = errors * errors * represented
    norm = xp.sqrt(squares.sum(0))
    # This is 1 / sqrt(n) if n rows share the error equally.
    concentration = xp.sqrt(((squares / (squares.sum(0) + _TINY)) ** 2).sum(0))
    safety = _SAFETY_OF_ONE_ROW * concentration
    found = [xp.where(safety > _SAFETY, safety, _SAFETY) * norm / (xp.sqrt((values * values).sum(0)) + _TINY)]
    starts = list(itertools.accumulate((each.shape[1] for each in results), initial=0))
    if summed:
        # The sample bounds the error of a total only loosely. Errors cancel in it as much as their rows' factors do.
        bound = abs((errors * represented).sum(0)) + _DEVIATIONS * norm * math.sqrt(len(values) / ROWS)
        of_totals = bound * _coherence(xp, factors) / (abs(values.sum(0)) + _TINY)
        found += [of_totals[starts[at] : starts[at + 1]] for at in summed]
    return xp.where(is_finite, xp.concatenate(found, 0).max(), math.inf)
