"""PyKeOps's clustering, and its ranges as tuples of six arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import ArrayLike
from kernfold._pairwise.formula import clusters
from kernfold._pairwise.formula.clusters import like
from kernfold._pairwise.formula.ranges import integers, on_host
from kernfold._pairwise.formula.rectangles import PAST_THE_END
from kernfold._pairwise.frameworks.detect import framework_of


def grid_cluster(x: ArrayLike, size: float) -> Any:
    """A label for each point's cell in a grid."""
    return clusters.grid_cluster(x, size)


def sort_clusters(x: ArrayLike, lab: ArrayLike) -> tuple[Any, Any]:
    """(x, lab), sorted by label. x may be a tuple or list of arrays."""
    return clusters.sort_clusters(x, lab)


def cluster_ranges(lab: ArrayLike, Nlab: ArrayLike | None = None) -> Any:  # noqa: N803
    """Where each cluster starts and stops once the points are sorted, (C, 2)."""
    if Nlab is None:
        labels = integers("lab", lab).ravel()
        counts = np.bincount(labels, minlength=clusters.cluster_count(labels))
    else:
        counts = on_host("Nlab", Nlab).astype("int64")
    return like(np.stack([counts.cumsum() - counts, counts.cumsum()], -1), lab)


def cluster_centroids(
    x: ArrayLike,
    lab: ArrayLike,
    Nlab: ArrayLike | None = None,  # noqa: N803
    weights: ArrayLike | None = None,
    weights_c: ArrayLike | None = None,
) -> Any:
    """Each cluster's mean. The totals `Nlab` and `weights_c` are not needed."""
    return clusters.cluster_centroids(x, lab, weights)


def cluster_ranges_centroids(
    x: ArrayLike, lab: ArrayLike, weights: ArrayLike | None = None, min_weight: float = 1e-9
) -> tuple[Any, Any, Any]:
    """Each cluster's range, mean and total weight. Weights below `min_weight` count as that."""
    if weights is not None:
        array: Any = weights if framework_of(weights) else on_host("weights", weights)
        weights = array.clip(min_weight, None)
    centroids, totals = clusters.centroids_and_masses(x, lab, weights)
    return cluster_ranges(lab), centroids, totals


def from_matrix(ranges_i: ArrayLike, ranges_j: ArrayLike, keep: ArrayLike) -> tuple[Any, ...]:
    """The six arrays in which block a of the rows meets block b of the columns where keep[a, b] holds."""
    rows, columns, kept = integers("ranges_i", ranges_i), integers("ranges_j", ranges_j), on_host("keep", keep) != 0
    if kept.shape != (len(rows), len(columns)):
        raise ValidationError(f"keep has shape {kept.shape}. Expected {(len(rows), len(columns))}, as the ranges say.")
    halves = [
        (own, matrix.sum(1).cumsum(), other[matrix.nonzero()[1]])
        for own, other, matrix in ((rows, columns, kept), (columns, rows, kept.T))
    ]
    # No index that JAX would wrap is in bounds.
    return tuple(like(array.clip(-1, PAST_THE_END), keep) for half in halves for array in half)


def swap_axes(ranges: Sequence[ArrayLike] | None) -> Sequence[Any] | None:
    """The ranges of the transpose."""
    return None if ranges is None else (*ranges[3:], *ranges[:3])
