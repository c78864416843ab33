"""Putting points into clusters, and in the order that `ranges_from_labels` needs."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import AnyArray, ArrayLike, NumpyArray
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.backends import label_sums
from kernfold._pairwise.formula.ranges import held_by, integers, on_host
from kernfold._pairwise.frameworks.base import NUMPY, Framework
from kernfold._pairwise.frameworks.detect import framework_of

# Past so many cells from the least point, float64 would misplace a point by more than a millionth of a cell.
_MAX_ROUNDED_CELLS = 2.0**32
# Labels may leave clusters empty, but far larger ones are ids, and their centroids would fill the memory.
_MAX_EMPTY_CLUSTERS = 10**8


def like(array: NumpyArray, model: Any, dtype: str | None = None) -> Any:
    """A NumPy array in the framework and on the device of `model`. The default dtype is that of indices."""
    framework = framework_of(model) or NUMPY
    return framework.cast(framework.adopt(array, model), dtype or framework.index_dtype)


def _concrete(name: str, value: Any) -> NumpyArray:
    array = on_host(name, value)
    if not isinstance(array, np.ndarray):
        raise ValidationError(f"{name} is traced, but the number of clusters depends on it. Cluster outside jit.")
    return array


def _real(name: str, array: NumpyArray) -> NumpyArray:
    if not any(kind in (framework_of(array) or NUMPY).dtype(array) for kind in ("float", "int", "bool")):
        raise ValidationError(f"{name} is {array.dtype}. Expected real numbers.")
    return array


def _as_rows(points: NumpyArray) -> NumpyArray:
    if points.ndim not in (1, 2) or points.shape[1:] == (0,):
        raise ValidationError(f"points has shape {tuple(points.shape)}. Expected (M, D) or (M,).")
    return _real("points", points[:, None] if points.ndim == 1 else points)


def _one_each(name: str, array: NumpyArray, count: int) -> NumpyArray:
    if tuple(array.shape) not in ((count,), (count, 1)):
        raise ValidationError(f"{name} has shape {tuple(array.shape)}. Expected ({count},), with one for each point.")
    return array.reshape(count)


def grid_cluster(points: ArrayLike, size: Any) -> Any:
    """Label each of the `points` (M, D) with its cell in a grid. The result is (M,).

    `size` is the side of a cell: a number or (D,). The occupied cells are numbered from 0, in lexicographic order.
    """
    array, sides = _as_rows(_concrete("points", points)), _real("size", _concrete("size", size)).astype("float64")
    if sides.shape not in ((), (1,), array.shape[1:]) or not (sides > 0).all():
        raise ValidationError(f"size is {size!r}. Expected a positive number, or {array.shape[1]} of them.")
    if not np.isfinite(array).all():
        raise ValidationError("points holds NaN or infinity, which lie in no cell. Leave those points out.")
    cells = np.stack([_cells(*both) for both in zip(array.T, np.broadcast_to(sides, array.shape[1:]), strict=True)], -1)
    order = np.lexsort(cells.T[::-1])
    labels = np.zeros(len(array), "int64")
    labels[order[1:]] = np.diff(cells[order], axis=0).any(axis=1).cumsum()
    return like(labels, points)


def _cells(values: NumpyArray, side: float) -> NumpyArray:
    """Numbers that are equal within a cell, and ascend from one cell to the next."""
    if len(values) == 0 or side == np.inf:
        return np.zeros(len(values))
    with np.errstate(over="ignore"):
        # Unsigned integers hold every difference from the least one.
        wide = values.astype("uint64" if values.dtype.kind in "iu" else "float64")
        offsets = wide - wide[values.argmin()]
        cells = np.floor(offsets / side)
    if cells.max() < _MAX_ROUNDED_CELLS and (wide.dtype.kind == "f" or offsets.max() <= 2**53):
        return cells
    distinct, places = np.unique(offsets if wide.dtype.kind == "u" else wide, return_inverse=True)
    exact = [Fraction(value) for value in distinct.tolist()]
    whole = np.array([(value - exact[0]) // Fraction(side) for value in exact], object)
    return np.append(0.0, (whole[1:] != whole[:-1]).cumsum())[places]


def sort_clusters(points: Any, labels: ArrayLike) -> tuple[Any, Any]:
    """Sort `points` (M, ...), or a tuple of such, and `labels` (M,) stably by label. Return both, differentiably."""
    given = [plain("points", each) for each in points] if isinstance(points, tuple | list) else []
    several = isinstance(points, tuple | list) and all(framework_of(each) for each in given)
    arrays = [_array("points", each) for each in (given if several else [points])] + [_array("labels", labels)]
    keys = integers("labels", labels)
    for array in arrays:
        if array.ndim == 0:
            raise ValidationError("points and labels must have one row for each point, but got a single number.")
        keys = _one_each("labels", keys, len(array))
    order = keys.argsort(stable=True)

    def ordered(array: NumpyArray) -> NumpyArray:
        if isinstance(order, np.ndarray):
            return array[like(order, array)]
        framework = framework_of(order) or NUMPY
        if framework_of(array) not in (NUMPY, framework):
            raise ValidationError("points and the traced labels belong to different frameworks. Convert them to one.")
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and framework.widest_int() == "int32":
            array = held_by(f"{array.dtype.kind}{min(array.itemsize, 4)}", "points", array)
        return framework.namespace.asarray(array)[order]

    found = [ordered(array) for array in arrays[:-1]]
    return (type(points)(found) if several else found[0]), ordered(arrays[-1].reshape(-1))


def _array(name: str, value: Any) -> NumpyArray:
    value = plain(name, value)
    return value if framework_of(value) else on_host(name, value)


def cluster_centroids(points: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """The mean (C, D) of `points` (M, D) by `labels` (M,) from 0 up, with `weights` (M,). An empty one gives NaN."""
    return centroids_and_masses(points, labels, weights)[0]


def cluster_count(labels: NumpyArray) -> int:
    count = int(labels.max(initial=0)) + 1 if len(labels) else 0
    if labels.min(initial=0) < 0 or count > len(labels) + _MAX_EMPTY_CLUSTERS:
        raise ValidationError(
            f"labels runs from {labels.min()} to {labels.max()}. Expected labels from 0 up, with few left out. "
            "np.unique(labels, return_inverse=True) numbers them so."
        )
    return count


def centroids_and_masses(points: ArrayLike, labels: ArrayLike, weights: ArrayLike | None) -> tuple[Any, Any]:
    own = framework_of(plain("points", points))
    points = _as_rows(_array("points", points))
    keys = _one_each("labels", integers("labels", _concrete("labels", labels)), len(points))
    count = cluster_count(keys)
    masses = np.ones(len(keys)) if weights is None else _real("weights", _array("weights", weights))
    masses = _one_each("weights", masses, len(keys))[:, None]
    dtype = own.dtype(points) if own and "float" in own.dtype(points) else None

    # The host has float64, but no derivatives.
    moving = [each for each in (points, masses) if (framework_of(each) or NUMPY).is_differentiated(each)]
    model = moving[0] if moving else keys
    framework = framework_of(model) or NUMPY
    dtype = dtype or (framework if moving else own or NUMPY).default_float()
    working = "float32" if moving and (dtype != "float64" or framework.widest_int() == "int32") else "float64"

    def prepared(name: str, array: NumpyArray) -> AnyArray:
        if not (moving and framework_of(array) is framework):
            array = on_host(name, array)
            # `_means` reads these in place.
            if not moving and name == "points" and array.dtype == np.float32:
                return array
            array = array.astype(working, copy=False)
        return like(array, model, working)

    with np.errstate(all="ignore"):
        found = _means(framework, prepared("points", points), prepared("weights", masses), keys, count)
    centroids, totals = (
        like(each, model if moving else points, working if dtype == "float64" and moving else dtype) for each in found
    )
    return centroids, totals


def _means(framework: Framework, points: AnyArray, masses: AnyArray, keys: NumpyArray, count: int) -> tuple[Any, Any]:
    # Measured from one of its own points, a cluster far from the origin loses no digits to its sum.
    members = np.zeros(count, "int64")
    members[keys] = np.arange(len(keys))
    xp, origins, places = framework.namespace, framework.detach(points)[like(members, points)], like(keys, points)
    origins = framework.cast(xp.where(xp.isfinite(origins), origins, 0), framework.dtype(masses))
    totals = framework.sum_by_label(masses, places, count)
    shares = masses / totals[places]
    if isinstance(points, np.ndarray) and points.size >= label_sums.MIN_SIZE:
        shifts: AnyArray = label_sums.label_sums(points, np.asarray(origins), shares, keys)
    else:
        shifts = framework.sum_by_label(shares * (points - origins[places]), places, count)
    return xp.where(totals == 0, np.nan, origins + shifts), totals[:, 0]
