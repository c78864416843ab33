"""Points, and checks against float64, made by PyTorch on the device where a row runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import kernfold as kf
from kernfold._bench.contest import Case, Contest, Entrant, in_torch
from kernfold._core.runtime import cpu, cuda

if TYPE_CHECKING:
    from torch import Tensor

SECONDS = 0.12  # for which each entrant is timed
TOLERANCE = 2e-6  # in float32
_CHECKED_PAIRS, _CHUNK = 2**24, 2**23
_NARROW = 8  # Up to this width, the reference subtracts the points.


class Source:
    """Seeded tensors on one device, "cpu" or "cuda"."""

    def __init__(self, device: str, seed: int = 0) -> None:
        import torch

        if device == "cuda" and not torch.cuda.is_available():
            raise ImportError("PyTorch has no CUDA support")
        torch.set_num_threads(cpu.thread_count())
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        import torch

        return torch.randn(shape, device=self.device, generator=self.generator)

    def spread(self, *shape: int) -> Tensor:
        """Normal points with an expected squared norm of 1."""
        return self.normal(*shape).mul_(shape[-1] ** -0.5)

    def cube(self, *shape: int) -> Tensor:
        import torch

        return torch.rand(shape, device=self.device, generator=self.generator)

    def around(self, centres: Tensor, radius: float, *shape: int) -> Tensor:
        """Points in normal clusters of this root-mean-square radius."""
        import torch

        chosen = torch.randint(len(centres), shape, device=self.device, generator=self.generator)
        return self.spread(*shape, centres.shape[-1]).mul_(radius).add_(centres[chosen])


def unit(points: Tensor) -> Tensor:
    return points / points.norm(dim=-1, keepdim=True)


def snapped(points: Tensor, step: float) -> Tensor:
    """Round to multiples of a power of 2. Short sums of products are then exact, so all precisions agree at a jump."""
    return (points / step).round() * step


def distance(x: Tensor, y: Any) -> kf.Formula:
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def entrant(device: str, call: Callable[[], Any]) -> Entrant:
    return in_torch(call) if device == "cuda" else Entrant(call)


def checked_rows(rows: int, columns: int) -> slice:
    """Choose 16 to 1,024 evenly spaced rows, the last among them."""
    step = -(-rows // max(16, min(1024, _CHECKED_PAIRS // columns)))
    return slice((rows - 1) % step, None, step)


def exact_distances(x: Tensor, y: Tensor, periodic: bool = False) -> Tensor:
    """Return the squared distances (..., M, N) in float64. A periodic box has sides of 1."""
    import torch

    def to(y: Tensor) -> Tensor:
        if x.shape[-1] <= _NARROW:
            gaps = (a[..., :, None] - b[..., None, :] for a, b in zip(x.unbind(-1), y.unbind(-1), strict=True))
            return functools.reduce(torch.add, ((gap - _away(gap) if periodic else gap).square() for gap in gaps))
        norms = x.square().sum(-1)[..., :, None] + y.square().sum(-1)[..., None, :]
        squares = norms - 2 * x @ y.mT
        # Of a point's distance to itself, only rounding errors are left.
        return squares.where(squares > 1e-13 * norms, 0)

    x = x.double()
    return torch.cat([to(part.double()) for part in y.split(max(1, _CHUNK // y[..., 0, :].numel()), -2)], -1)


def _away(gaps: Tensor) -> Tensor:
    """Round halves away from 0, as `kf.round` does."""
    return (gaps.detach() * (1 + 2**-50)).round()


def relative_error(found: Tensor, right: Tensor) -> float:
    gap = (found.detach().reshape(right.shape).double() - right).norm()
    return float(gap and gap / right.norm())


def selection_error(values: Tensor, found: Tensor, scale: float = 1e-30) -> float:
    """Return how far the values at the indices `found` (..., M, k) are from the k least, relative to those or `scale`.

    Indices are not compared, since two values may lie within a rounding error of each other.
    """
    ordered = found.long().sort().values
    if (ordered.diff() == 0).any() or ordered.min() < 0 or ordered.max() >= values.shape[-1]:
        return float("inf")
    least = values.topk(found.shape[-1], largest=False).values
    return float(((values.gather(-1, found.long()) - least).abs() / least.abs().clamp(min=scale)).max())


def neighbours_error(x: Tensor, y: Tensor, found: Any, periodic: bool = False) -> float:
    import torch

    rows = checked_rows(len(x), len(y))
    return selection_error(exact_distances(x[rows], y, periodic), torch.as_tensor(found).reshape(len(x), -1)[rows])


def sum_error(terms: Callable[[Tensor], Tensor], x: Tensor, weights: Tensor, found: Tensor) -> float:
    """`terms` gives the matrix in float64, for some of the rows of x."""
    rows = checked_rows(len(x), len(weights))
    return relative_error(found[rows], terms(x[rows]) @ weights.double())


class Shape(NamedTuple):
    rows: int
    columns: int
    width: int = 3
    k: int = 10
    dtype: str = "float32"


def case(name: str, required: float | None, prepare: Callable[..., Contest], *arguments: object) -> Case:
    """Make a row of `prepare(device, *arguments)`. It runs on the GPU unless its name begins with CPU."""
    device, why_skipped = ("cpu", str) if name.startswith("CPU") else ("cuda", cuda.why_unavailable)
    return Case(name, required, functools.partial(prepare, device, *arguments), why_skipped)


def contest(
    device: str,
    ours: Callable[[], Any],
    error: Callable[[Any], float],
    peer: str,
    theirs: Callable[[], Any],
    tolerance: float = TOLERANCE,
) -> Contest:
    """Make a contest with one peer that needs no preparing."""
    return Contest(entrant(device, ours), error, tolerance, {peer: lambda: entrant(device, theirs)}, seconds=SECONDS)
