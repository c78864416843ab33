"""The pairwise benchmark's rows on points in space: pruning, neighbour lists, indexes and the cost of selections."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import kernfold as kf
from kernfold._bench import pairwise_tensors as tensors
from kernfold._bench.contest import Contest, Entrant
from kernfold._bench.pairwise_tensors import SECONDS, TOLERANCE, Shape, Source, case, distance
from kernfold._core.runtime.cpu import thread_count

if TYPE_CHECKING:
    from torch import Tensor

_SHARPNESS = 5000  # of a Gaussian of σ 0.01
_RAGGED = (0.8, 1.2, 0.9, 1.1)  # the clouds' sizes over their mean


def _in_a_cube(device: str, *shape: int) -> Tensor:
    """A difference of such coordinates is exact, and so is its nearest image."""
    return tensors.snapped(Source(device, math.prod(shape)).cube(*shape), 2**-24)


def _periodic_distance(x: Tensor, side: float = 1.0) -> kf.Formula:
    gap = kf.Vi(x) - kf.Vj(x)
    return kf.sqnorm(gap - side * kf.round(gap / side))


def _default_pruning(device: str, shape: Shape) -> Contest:
    x = _in_a_cube(device, shape.rows, shape.width)

    def nearest() -> Tensor:
        return distance(x, x).argkmin(shape.k)

    error = functools.partial(tensors.neighbours_error, x, x)
    return tensors.contest(device, nearest, error, "ours with prune=True", kf.options(prune=True)(nearest))


def _neighbour_list(device: str, shape: Shape) -> Contest:
    x, rows = _in_a_cube(device, shape.rows, 3), tensors.checked_rows(shape.rows, shape.rows)
    squared_radius = (3 * shape.k / (4 * math.pi * shape.rows)) ** (2 / 3)

    def error(result: tuple[Tensor, Tensor, Any]) -> float:
        """Return how far from the radius a misjudged pair lies, at most."""
        i, j, count = result
        if count != len(i) or ((i * len(x) + j).diff() <= 0).any():
            return math.inf
        excess = tensors.exact_distances(x[rows], x, periodic=True) / squared_radius - 1
        listed, is_checked = excess.new_zeros(excess.shape).bool(), i % rows.step == rows.start
        listed[i[is_checked] // rows.step, j[is_checked]] = True
        return float(excess.abs().where(listed != (excess < 0), 0).max())

    return tensors.contest(
        device,
        lambda: (_periodic_distance(x) < squared_radius).pairs(),
        error,
        f"our {shape.k} nearest in an open box",
        lambda: distance(x, x).argkmin(shape.k),
    )


def _index(device: str, shape: Shape) -> Contest:
    x, y = (_in_a_cube(device, count, shape.width) for count in (shape.rows, shape.columns))
    index = kf.PointIndex(y)

    def scipy() -> Iterator[Entrant]:
        from scipy.spatial import cKDTree

        tree, queries = cKDTree(y.numpy()), x.numpy()
        for threads in {1, thread_count()}:
            yield Entrant(functools.partial(tree.query, queries, shape.k, workers=threads))

    ours = Entrant(lambda: distance(x, index).argkmin(shape.k))
    error = functools.partial(tensors.neighbours_error, x, y)
    return Contest(ours, error, TOLERANCE, {"a prebuilt cKDTree": scipy}, seconds=SECONDS)


def _ragged(device: str, shape: Shape) -> Contest:
    batch = _in_a_cube(device, len(_RAGGED), shape.rows, shape.width)
    x, stops = batch.flatten(0, 1), np.cumsum(np.multiply(_RAGGED, shape.rows)).round().astype(int)
    labels = np.searchsorted(stops, np.arange(len(x)), "right")
    ranges = kf.ranges_from_labels(labels, labels)

    def error(found: Tensor) -> float:
        clouds = map(slice, (0, *stops), stops)
        return max(tensors.neighbours_error(x[cloud], x[cloud], found[cloud] - cloud.start) for cloud in clouds)

    return tensors.contest(
        device,
        lambda: distance(x, x).argkmin(shape.k, ranges=ranges),
        error,
        "ours with a batch axis",
        lambda: distance(batch, batch).argkmin(shape.k),
    )


def _periodic_nearest(device: str, shape: Shape) -> Contest:
    x = _in_a_cube(device, shape.rows, shape.width)
    return tensors.contest(
        device,
        lambda: _periodic_distance(x).argkmin(shape.k),
        functools.partial(tensors.neighbours_error, x, x, periodic=True),
        "ours in an open box",
        lambda: distance(x, x).argkmin(shape.k),
    )


def _periodic_sum(device: str, shape: Shape) -> Contest:
    x, weights = _in_a_cube(device, shape.rows, shape.width), Source(device).normal(shape.rows, 1)

    def terms(rows: Tensor) -> Tensor:
        return (-_SHARPNESS * tensors.exact_distances(rows, x, periodic=True)).exp()

    return tensors.contest(
        device,
        lambda: kf.exp(-_SHARPNESS * _periodic_distance(x)) @ weights,
        functools.partial(tensors.sum_error, terms, x, weights),
        "ours in an open box",
        lambda: kf.exp(-_SHARPNESS * distance(x, x)) @ weights,
    )


def _selection_gradient(device: str, shape: Shape) -> Contest:
    import torch

    source, k = Source(device), shape.k
    x, y = (source.spread(count, shape.width).requires_grad_() for count in (shape.rows, shape.columns))
    cotangent = source.normal(shape.rows, k)

    def chosen() -> Tensor:
        squares = distance(x.detach(), y.detach())
        return squares.argmin(over="j") if k == 1 else squares.argkmin(k)

    def selected(x: Tensor, y: Tensor) -> Tensor:
        return distance(x, y).min(over="j") if k == 1 else distance(x, y).kmin(k)

    def gathered(x: Tensor, y: Tensor) -> Tensor:
        return (x[:, None] - y[chosen()]).square().sum(-1)

    def with_gradients(least: Callable[[Tensor, Tensor], Tensor], *points: Tensor) -> tuple[Tensor, ...]:
        values = least(*points)
        return values.detach(), *torch.autograd.grad(values, points, cotangent.to(values.dtype))

    def error(found: tuple[Tensor, ...]) -> float:
        """A near-tie may go either way, so the gradients are those of our own neighbours, which are checked too."""
        right = with_gradients(gathered, x.double(), y.double())
        return max(
            tensors.neighbours_error(x.detach(), y.detach(), chosen()), *map(tensors.relative_error, found, right)
        )

    ours, theirs = (functools.partial(with_gradients, least, x, y) for least in (selected, gathered))
    return tensors.contest(device, ours, error, "our indices and a gather", theirs)


def _large_k(device: str, shape: Shape) -> Contest:
    source = Source(device)
    x, y = (source.spread(count, shape.width) for count in (shape.rows, shape.columns))

    def by_sorting() -> object:
        queries, points = x.numpy(), y.numpy()
        return np.argsort(np.einsum("jd,jd->j", points, points) - 2 * queries @ points.T)[:, : shape.k]

    error = functools.partial(tensors.neighbours_error, x, y)
    return tensors.contest(device, lambda: distance(x, y).argkmin(shape.k), error, "NumPy's sort", by_sorting)


CASES = (
    case("space: 16 nearest in a cube, N 1e5", 0.95, _default_pruning, Shape(10**5, 10**5, k=16)),
    case("space: periodic pairs in a radius, 50 each, N 1e6", 0.8, _neighbour_list, Shape(10**6, 10**6, k=50)),
    case("CPU PointIndex, 10 nearest, 1e3 of 1e6", 0.7, _index, Shape(1000, 10**6)),
    case("CPU 10 nearest in 4 ragged clouds of 3e4", 0.7, _ragged, Shape(30_000, 30_000)),
    case("CPU periodic box, 10 nearest, N 1e5", 0.5, _periodic_nearest, Shape(10**5, 10**5)),
    case("CPU periodic box, Gaussian sum of σ 0.01, N 1e5", 0.5, _periodic_sum, Shape(10**5, 10**5)),
    case("CPU min with its gradient, N 2e4", 0.85, _selection_gradient, Shape(20_000, 20_000, k=1)),
    case("CPU kmin with its gradient, k 10, N 2e4", 0.85, _selection_gradient, Shape(20_000, 20_000)),
    case("CPU 3e4 nearest of 3e5, 8 rows", 0.5, _large_k, Shape(8, 300_000, k=30_000)),
)
