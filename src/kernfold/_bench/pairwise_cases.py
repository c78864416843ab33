"""The pairwise benchmark's cases, their data, and their right results in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._bench.contest import relative_error
from kernfold._core.runtime.arrays import NumpyArray

_CHECKED = 64
# Points x and y, weights b, and a cotangent for the result.
Data = Sequence[NumpyArray]


class Pairs(NamedTuple):
    name: str
    job: str  # "gaussian", "gradients", "logsumexp" or "nearest"
    rows: int
    columns: int
    # For each peer, the least ratio of its time to ours that the project accepts.
    required: dict[str, float]
    platform: str = "gpu"
    framework: str = "torch"
    outputs: int = 1
    dtype: str = "float32"
    width: int = 3
    # Whether the points fill the unit cube. Otherwise they are normal, with an expected squared norm of 1.
    cube: bool = False
    sharpness: float = 1.0  # what multiplies a Gaussian's squared distances
    neighbours: int = 10
    batch: tuple[int, ...] = ()
    clusters: int = 0  # if not 0, the points are moved to so many centres, which lie 11 radii from the origin


SHAPES = (
    Pairs("Gaussian sum, N 1e3, jax.jit", "gaussian", 10**3, 10**3, {"PyKeOps": 4}, framework="jax"),
    Pairs("Gaussian sum, N 1e4, jax.jit", "gaussian", 10**4, 10**4, {"PyKeOps": 4}, framework="jax"),
    Pairs("Gaussian sum, N 1e3, eager PyTorch", "gaussian", 10**3, 10**3, {"PyKeOps": 1.5}),
    Pairs("Gaussian sum, N 1e4, eager PyTorch", "gaussian", 10**4, 10**4, {"PyKeOps": 1.5}),
    Pairs("Gaussian sum, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1.5}),
    Pairs("Gaussian sum, N 1e6", "gaussian", 10**6, 10**6, {"PyKeOps": 1.45}),
    Pairs("with gradients in x, y, b, N 1e5", "gradients", 10**5, 10**5, {"PyKeOps": 2}),
    Pairs("16 output columns, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1.4}, outputs=16),
    Pairs("float64, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1}, dtype="float64"),
    Pairs("M 200, N 2e6", "gaussian", 200, 2 * 10**6, {"PyKeOps": 50}),
    Pairs("logsumexp, N 1e5", "logsumexp", 10**5, 10**5, {"PyKeOps": 1.8}),
    Pairs("10 nearest, N 1e5", "nearest", 10**5, 10**5, {"PyKeOps": 2}),
    Pairs("CPU Gaussian sum, N 2e4", "gaussian", 20_000, 20_000, {"PyKeOps": 10, "XLA": 2.5}, "cpu", "jax"),
    Pairs("CPU logsumexp, N 2e4", "logsumexp", 20_000, 20_000, {"PyKeOps": 10, "XLA": 2.5}, "cpu", "jax"),
    Pairs("wide Gaussian sum, D 16, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 4}, width=16),
    Pairs("wide Gaussian sum, D 64, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 10}, width=64),
    Pairs("wide Gaussian sum, D 128, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 8}, width=128),
    Pairs("wide logsumexp, D 128, N 1e5", "logsumexp", 10**5, 10**5, {"PyKeOps": 7}, width=128),
    Pairs("wide 10 nearest, D 128, N 1e5", "nearest", 10**5, 10**5, {"PyKeOps": 4}, width=128),
    Pairs("10 nearest in a cube, N 1e6", "nearest", 10**6, 10**6, {"PyKeOps": 20}, cube=True),
    Pairs("σ 0.01 in a cube, N 1e6", "gaussian", 10**6, 10**6, {"PyKeOps": 15}, cube=True, sharpness=5000),
    Pairs("CPU 10 nearest in a cube, N 2e5", "nearest", 200_000, 200_000, {"SciPy": 0.5}, "cpu", "numpy", cube=True),
)
# Shapes that no heuristic was made for. They must only be no slower than the peer.
OTHER_SHAPES = (
    Pairs("other shapes: Gaussian sum, D 5, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1}, width=5),
    Pairs("other shapes: Gaussian sum, D 200, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1}, width=200),
    Pairs("other shapes: 100 nearest, N 1e5", "nearest", 10**5, 10**5, {"PyKeOps": 1}, neighbours=100),
    Pairs("other shapes: 20000 clouds of 100", "gaussian", 100, 100, {"PyKeOps": 1}, batch=(20_000,)),
    Pairs(
        "other shapes: 100 clusters, D 128, N 1e5", "gaussian", 10**5, 10**5, {"PyKeOps": 1}, width=128, clusters=100
    ),
)


def data(case: Pairs) -> Data:
    rng = np.random.default_rng(0)
    shapes = [(*case.batch, length, case.width) for length in (case.rows, case.columns)]
    x, y = (rng.random(shape) if case.cube else rng.standard_normal(shape) / case.width**0.5 for shape in shapes)
    b, cotangent = (rng.standard_normal((*case.batch, length, case.outputs)) for length in (case.columns, case.rows))
    if case.clusters:
        centres = rng.standard_normal((case.clusters, case.width)) * 11 / case.width**0.5
        x, y = (points + rng.choice(centres, points.shape[:-1]) for points in (x, y))
    return [array.astype(case.dtype) for array in (x, y, b, cotangent)]


def error(case: Pairs, arrays: Data, result: Any) -> float:
    """Return the greatest relative error of a result, or of it and its gradients, over some of the rows."""
    last, given = (-1,) * len(case.batch), result if case.job == "gradients" else [result]
    x, y, b, cotangent = (array[last].astype("float64") for array in arrays)
    results = [np.asarray(each.numpy(force=True) if hasattr(each, "numpy") else each)[last] for each in given]
    i, j = (np.linspace(0, len(points) - 1, _CHECKED).astype(int) for points in (x, y))

    def squared(points: NumpyArray, others: NumpyArray) -> NumpyArray:
        return (points**2).sum(1, keepdims=True) + (others**2).sum(1) - 2 * points @ others.T

    def pull(weights: NumpyArray, points: NumpyArray, others: NumpyArray) -> NumpyArray:
        return 2 * (weights @ others - weights.sum(1, keepdims=True) * points)

    distances = squared(x[i], y) * case.sharpness
    if case.job == "nearest":
        # Distances, not indices, since two neighbours may lie within a rounding error of each other.
        compared = [(np.take_along_axis(distances, results[0][i], 1), np.sort(distances)[:, : case.neighbours])]
    elif case.job == "logsumexp":
        compared = [(results[0][i], np.log(np.exp(b.T - distances).sum(1, keepdims=True)))]
    else:
        compared = [(results[0][i], np.exp(-distances) @ b)]
    if case.job == "gradients":
        transposed = np.exp(-squared(y[j], x))
        compared += [
            (results[1][i], pull(np.exp(-distances) * (cotangent[i] @ b.T), x[i], y)),
            (results[2][j], pull(transposed * (b[j] @ cotangent.T), y[j], x)),
            (results[3][j], transposed @ cotangent),
        ]
    return float(np.max([relative_error(*pair) for pair in compared]))
