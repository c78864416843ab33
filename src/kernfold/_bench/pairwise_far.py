"""The pairwise benchmark's rows on sums to a tolerance. Our time includes the tree, and weights have both signs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import kernfold as kf
from kernfold._bench import pairwise_tensors as tensors
from kernfold._bench.contest import Contest, Entrant, Row, as_tensors
from kernfold._bench.pairwise_tensors import SECONDS, Shape, Source, case, distance

if TYPE_CHECKING:
    from torch import Tensor

_SHARPNESS = 12.5  # of a Gaussian of σ 0.2
_CHECKED_ROWS, _CHECKED_AT_ONCE = 256, 2**16
# The exact sum is timed on as many rows as make so many pairs, and its time is scaled up.
_TIMED_PAIRS = {"cpu": 4 * 10**9, "cuda": 2 * 10**11}
_JAXFMM_ORDER = 4

_CLOUDS: dict[str, Callable[[Source, int], Tensor]] = {
    "cube": lambda source, n: source.cube(n, 3),
    "sphere": lambda source, n: tensors.unit(source.normal(n, 3)),
    "Plummer": lambda source, n: tensors.unit(source.normal(n, 3)) * (source.cube(n, 1) ** (-2 / 3) - 1 + 1e-7) ** -0.5,
}
# Each as a formula, and as the same function of a tensor, of the squared distance.
_KERNELS: dict[str, tuple[Callable[[kf.Formula], kf.Formula], Callable[[Tensor], Tensor]]] = {
    "1 / r": (kf.rsqrt, lambda d: d.rsqrt().where(d > 0, 0)),
    "Gaussian": (lambda d: kf.exp(-_SHARPNESS * d), lambda d: (-_SHARPNESS * d).exp()),
}


def _data(device: str, shape: Shape, cloud: str) -> tuple[Tensor, Tensor]:
    source = Source(device)
    return _CLOUDS[cloud](source, shape.rows), source.normal(shape.rows, 1)


def _sum(kernel: str, x: Tensor, y: Tensor, weights: Tensor, tolerance: float | None = None) -> Tensor:
    return (_KERNELS[kernel][0](distance(x, y)) * kf.Vj(weights)).sum(over="j", tolerance=tolerance)


def _error(kernel: str, x: Tensor, weights: Tensor, found: Any) -> float:
    rows = slice(None, None, -(-len(x) // _CHECKED_ROWS))
    parts = zip(x.split(_CHECKED_AT_ONCE), weights.split(_CHECKED_AT_ONCE), strict=True)
    right: Any = sum(_KERNELS[kernel][1](tensors.exact_distances(x[rows], y)) @ own.double() for y, own in parts)
    return tensors.relative_error((found if hasattr(found, "detach") else as_tensors(found))[rows], right)


def _beside_exact(device: str, shape: Shape, kernel: str, cloud: str, tolerance: float) -> Contest:
    import torch

    x, weights = _data(device, shape, cloud)
    ours, rows = functools.partial(_sum, kernel, x, x, weights, tolerance), x[: _TIMED_PAIRS[device] // len(x)]

    def exact() -> Entrant:
        return tensors.entrant(device, lambda: _sum(kernel, rows, x, weights))._replace(share=len(x) / len(rows))

    def memory() -> Row:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        ours()
        return {"bytes a point": (torch.cuda.max_memory_allocated() - held) / len(x)}

    error = functools.partial(_error, kernel, x, weights)
    contest = Contest(tensors.entrant(device, ours), error, tolerance, {"our exact sum": exact}, seconds=SECONDS)
    return contest._replace(more_figures=memory) if device == "cuda" else contest


def _beside_jaxfmm(device: str, shape: Shape, tolerance: float) -> Contest:
    """Its tree is built beforehand, and its error is the greater."""
    x, weights = _data(device, shape, "cube")

    def jaxfmm() -> Entrant:
        import jax
        from jaxfmm import kifmm

        points, charges = (jax.dlpack.from_dlpack(each) for each in (x, 4 * math.pi * weights[:, 0]))
        potential = kifmm.compile_evaluator(kifmm.setup(points, p=_JAXFMM_ORDER))
        return Entrant(lambda: potential(charges), jax.block_until_ready)

    ours = tensors.entrant(device, functools.partial(_sum, "1 / r", x, x, weights, tolerance))
    error = functools.partial(_error, "1 / r", x, weights)
    return Contest(ours, error, tolerance, {"jaxFMM": jaxfmm}, peer_figures=("ms", "error"), seconds=SECONDS)


def _points(count: float) -> Shape:
    return Shape(int(count), int(count))


CASES = (
    case("tolerance 1e-4: 1 / r in a cube, N 1e6", 10, _beside_exact, _points(1e6), "1 / r", "cube", 1e-4),
    case("tolerance 1e-4: 1 / r in a Plummer sphere, N 1e6", 7, _beside_exact, _points(1e6), "1 / r", "Plummer", 1e-4),
    case("tolerance 1e-4: 1 / r on a surface, N 1e6", 7, _beside_exact, _points(1e6), "1 / r", "sphere", 1e-4),
    case("tolerance 1e-4: 1 / r in a cube, N 1e7", 80, _beside_exact, _points(1e7), "1 / r", "cube", 1e-4),
    case("tolerance 1e-5: Gaussian of σ 0.2, N 1e6", 20, _beside_exact, _points(1e6), "Gaussian", "cube", 1e-5),
    case("tolerance 1e-4: beside jaxFMM, N 1e6", 1, _beside_jaxfmm, _points(1e6), 1e-4),
    case("CPU tolerance 1e-3: 1 / r in a cube, N 2e5", 4, _beside_exact, _points(2e5), "1 / r", "cube", 1e-3),
    case("tolerance 1e-4: 1 / r in a cube, N 1e8", None, _beside_exact, _points(1e8), "1 / r", "cube", 1e-4),
)
