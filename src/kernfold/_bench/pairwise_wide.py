"""The pairwise benchmark's rows on embeddings: k-means, search and Sinkhorn, beside the specialists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import kernfold as kf
from kernfold._bench import pairwise_tensors as tensors
from kernfold._bench.contest import Case, Contest, Entrant, in_torch
from kernfold._bench.pairwise_tensors import SECONDS, TOLERANCE, Shape, Source, distance, entrant
from kernfold._core.runtime.cpu import thread_count

if TYPE_CHECKING:
    from torch import Tensor

# Two embeddings of one cluster have a cosine of about 0.9.
_CLUSTERS, _RADIUS = 100, 0.3
_EPSILON = 0.05
_BLOCK = 4096  # rows of `mm` and `topk`
_LLOYD_STEPS = 10


def _points(source: Source, shape: Shape, clustered: bool) -> list[Tensor]:
    import torch

    centres = source.spread(_CLUSTERS, shape.width)

    def cloud(count: int) -> Tensor:
        # Parts keep the float32 copies of a large 16-bit corpus small.
        points = centres.new_empty((count, shape.width), dtype=getattr(torch, shape.dtype))
        for part in points.split(2**17):
            made = source.around(centres, _RADIUS, len(part)) if clustered else source.spread(*part.shape)
            part.copy_(tensors.unit(made) if clustered else made)
        return points

    return [cloud(shape.rows), cloud(shape.columns)]


def _squared_norms(points: Tensor) -> Tensor:
    import torch

    return torch.linalg.vector_norm(points, dim=1, dtype=torch.float32).square()


def _flash_kmeans(x: Tensor, y: Tensor, _: int) -> Entrant:
    """Its own loop computes the points' norms once, so they are not timed."""
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    return in_torch(functools.partial(euclid_assign_triton, x[None], y[None], _squared_norms(x)[None]))


def _mm_and_topk(x: Tensor, y: Tensor, k: int) -> Entrant:
    """An index would keep the corpus's norms, so they are not timed."""
    import torch

    norms = _squared_norms(y).to(y.dtype)

    def search(queries: Tensor) -> Tensor:
        return norms.addmm(queries, y.T, alpha=-2).topk(k, largest=False).indices

    return in_torch(lambda: search(x) if len(x) <= _BLOCK else torch.cat([search(part) for part in x.split(_BLOCK)]))


def _flashlib(x: Tensor, y: Tensor, k: int) -> Entrant:
    from flashlib import flash_knn

    return in_torch(lambda: flash_knn(x, y, k, return_distances=False))


def _faiss(x: Tensor, y: Tensor, k: int) -> Entrant:
    """Its flat index is built beforehand."""
    import faiss

    faiss.omp_set_num_threads(thread_count())
    index = faiss.IndexFlatL2(y.shape[1])
    index.add(y.numpy())
    return Entrant(lambda: index.search(x.numpy(), k)[1])


_SEARCHES = {"flash-kmeans": _flash_kmeans, "mm and topk": _mm_and_topk, "FlashLib": _flashlib, "FAISS": _faiss}


def _search(device: str, shape: Shape, clustered: bool, peer: str) -> Contest:
    x, y = _points(Source(device), shape, clustered)
    return Contest(
        entrant(device, lambda: distance(x, y).argmin(over="j") if shape.k == 1 else distance(x, y).argkmin(shape.k)),
        functools.partial(tensors.neighbours_error, x, y),
        TOLERANCE,
        {peer: functools.partial(_SEARCHES[peer], x, y, shape.k)},
        peer_figures=("ms", "error"),
        seconds=SECONDS,
    )


def _kmeans_step(device: str, shape: Shape, clustered: bool) -> Contest:
    x, centres = _points(Source(device), shape, clustered)

    def step() -> tuple[Tensor, Tensor]:
        labels = distance(x, centres).argmin(over="j")[:, 0]
        counts = labels.bincount(minlength=len(centres)).clamp(min=1)
        return labels, centres.new_zeros(centres.shape).index_add_(0, labels, x) / counts[:, None]

    def scikit_learn() -> Entrant:
        """It has no call for one step, so a fit's time is divided among its steps and its last assignment."""
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        def fit() -> Any:
            with threadpool_limits(thread_count()):
                return KMeans(len(centres), init=centres.numpy(), max_iter=_LLOYD_STEPS, tol=0).fit(x.numpy())

        # A fit that converges early needs no last assignment.
        steps = fit().n_iter_
        return Entrant(fit, share=1 / (steps + (steps == _LLOYD_STEPS)))

    def error(result: tuple[Tensor, Tensor]) -> float:
        return tensors.neighbours_error(x, centres, result[0])

    return Contest(entrant(device, step), error, TOLERANCE, {"scikit-learn": scikit_learn}, seconds=SECONDS)


def _logsumexp(device: str, shape: Shape, clustered: bool) -> Contest:
    source, rows = Source(device), tensors.checked_rows(shape.rows, shape.columns)
    (x, y), potential = _points(source, shape, clustered), source.normal(shape.columns)
    right = (potential - tensors.exact_distances(x[rows], y) / _EPSILON).logsumexp(1)

    def flash_sinkhorn() -> Iterator[Entrant]:
        """Its autotuner takes minutes, so the fastest of three configurations counts. Its norms are not timed."""
        from flash_sinkhorn.kernels.sinkhorn_flashstyle_sqeuclid import flashsinkhorn_lse

        shift, bias = _squared_norms(x) / _EPSILON, potential - _squared_norms(y) / _EPSILON

        def call(**config: int) -> Tensor:
            return -flashsinkhorn_lse(x, y, bias, _EPSILON, autotune=False, num_stages=3, **config) / _EPSILON - shift

        for block_n, warps in ((128, 4), (128, 8), (64, 4)):
            yield in_torch(functools.partial(call, block_n=block_n, num_warps=warps))

    return Contest(
        entrant(device, lambda: (kf.Vj(potential) - distance(x, y) / _EPSILON).logsumexp(over="j")),
        lambda found: tensors.relative_error(found[rows], right),
        TOLERANCE,
        {"FlashSinkhorn in TF32": flash_sinkhorn},
        peer_figures=("ms", "error"),
        seconds=SECONDS,
    )


def _tight_clusters(device: str, shape: Shape) -> Contest:
    """The two clusters lie 11 of their radii from the origin."""
    source, counts = Source(device), (shape.rows, shape.columns)
    centres, weights = 11 * source.spread(2, shape.width), source.normal(shape.columns, 1)
    x, y = (source.around(centres, 1, count) for count in counts)
    spread = [source.spread(count, shape.width) for count in counts]
    return tensors.contest(
        device,
        lambda: kf.exp(-distance(x, y)) @ weights,
        functools.partial(tensors.sum_error, lambda rows: (-tensors.exact_distances(rows, y)).exp(), x, weights),
        "ours on spread points",
        lambda: kf.exp(-distance(*spread)) @ weights,
    )


def _on_both(name: str, required: float, prepare: Callable[..., Contest], shape: Shape, *peer: str) -> Iterator[Case]:
    for data in ("normal", "clustered"):
        yield tensors.case(f"{name}, {data}", required, prepare, shape, data == "clustered", *peer)


def _assignment(required: float, centres: int, width: int, dtype: str) -> Iterator[Case]:
    name = f"embeddings: k-means, 1e6 to {centres}, D {width}, {dtype}"
    return _on_both(name, required, _search, Shape(10**6, centres, width, 1, dtype), "flash-kmeans")


def _nearest(required: float, rows: str, columns: str, width: int, dtype: str, peer: str) -> Iterator[Case]:
    shape = Shape(int(float(rows)), int(float(columns)), width, 10, dtype)
    return _on_both(f"embeddings: 10 nearest, {rows} of {columns}, D {width}, {dtype}", required, _search, shape, peer)


CASES = (
    *_assignment(0.9, 1024, 128, "float16"),
    *_assignment(0.9, 8192, 128, "float16"),
    *_assignment(0.9, 1024, 512, "float16"),
    *_assignment(0.8, 1024, 128, "float32"),
    *_nearest(0.9, "16", "1e6", 128, "bfloat16", "mm and topk"),
    *_nearest(0.9, "16", "1e6", 768, "bfloat16", "mm and topk"),
    *_nearest(2.5, "2e4", "1e5", 768, "bfloat16", "mm and topk"),
    *_nearest(4, "2e4", "1e5", 768, "float32", "FlashLib"),
    *_on_both("embeddings: logsumexp, N 5e4, D 512", 0.85, _logsumexp, Shape(50_000, 50_000, 512)),
    tensors.case("embeddings: Gaussian sum, N 1e5, D 128, 2 clusters", 0.5, _tight_clusters, Shape(10**5, 10**5, 128)),
    *_on_both("CPU search: 10 nearest, 1e3 of 1e5, D 384", 1, _search, Shape(1000, 10**5, 384), "FAISS"),
    *_on_both("CPU k-means step, 5e4 to 256, D 384", 1, _kmeans_step, Shape(50_000, 256, 384)),
)
