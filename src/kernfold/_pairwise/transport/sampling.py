"""A sample of a weighted cloud, whose transport is a start for that of the whole.

Sinkhorn's iteration is slowest to mend smooth errors, so the sample is stratified in space: each region keeps its mass.
"""

from __future__ import annotations

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework

# A sample has one point in so many, and at least so many.
_THINNING, _LEAST = 8, 1000
# Strata in more coordinates would be too coarse in each.
MAX_COORDINATES = 3


def sample(framework: Framework, points: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Rows of points (N, D) that are drawn by their mean weight over the batch, and their new weights."""
    xp, length, weights = framework.namespace, len(points), framework.gathered(weights)
    if (count := max(length // _THINNING, _LEAST)) >= length:
        return framework.arange(length, weights), weights
    # The order runs along the first coordinate, within the cells of a grid over the others.
    cells, low, high = round(count ** (1 / points.shape[1])), xp.amin(points, axis=0), xp.amax(points, axis=0)
    unit = xp.nan_to_num((points - low) / (high - low)) * 0.999
    keys = unit[:, 0] + sum(xp.floor(unit[:, at] * cells) * cells ** (at - 1) for at in range(1, points.shape[1]))
    order, mean = framework.stable_argsort(keys), weights.reshape(-1, length).mean(axis=0)
    ends, strata = xp.cumsum(mean[order], 0), framework.cast(framework.arange(count, weights), framework.dtype(weights))
    rows = order[xp.searchsorted(ends, (strata + 0.5) / count * ends[-1]).clip(0, length - 1)]
    # No entry of a batch may be left without mass.
    shares = xp.nan_to_num(weights[..., rows, :] / mean[rows][:, None]) + 1e-12
    return rows, shares / shares.sum(axis=-2, keepdims=True)
