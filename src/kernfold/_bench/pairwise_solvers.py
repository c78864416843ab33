"""A Gaussian process's marginal likelihood and Sinkhorn's divergence, beside their libraries on PyKeOps.

Dense float64 would not fit, so the reference is our own call in float64, with more probes or a finer tolerance.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import kernfold as kf
from kernfold._bench import keops
from kernfold._bench.contest import Case, Contest, Entrant
from kernfold._bench.pairwise_tensors import SECONDS, Source, entrant, relative_error

if TYPE_CHECKING:
    from torch import Tensor

# It gives a loss and its gradient.
Run = Callable[[], tuple["Tensor", "Tensor"]]

# GPyTorch's preconditioner rank, tolerance, Lanczos steps and probes. The first are its defaults.
_GPYTORCH = ((15, 1.0, 20, 10), (100, 0.01, 100, 10), (400, 0.01, 50, 10), (1000, 0.01, 20, 10))
# The factor by which GeomLoss lowers its blur in each iteration. The first is its default.
_SCALINGS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995)
_BLUR = 0.05


def _with_gradient(loss: Tensor, of: Tensor) -> tuple[Tensor, Tensor]:
    import torch

    return loss.detach(), torch.autograd.grad(loss, of)[0]


def _contest(device: str, ours: Run, right: Run, tolerance: float, peer: str, ladder: Iterable[Run]) -> Contest:
    """The peer runs at the first of its settings with at most twice our error, or else at its most accurate."""
    expected, runs = right(), list(ladder)

    def error(found: Any) -> float:
        return max(relative_error(*both) for both in zip(found, expected, strict=True))

    def as_accurate() -> Entrant:
        errors, own = {}, error(ours())
        for run in runs:
            errors[run] = error(run())
            if errors[run] <= 2 * own:
                break
        return entrant(device, min(errors, key=errors.__getitem__))

    peers = {peer: as_accurate, f"{peer} at its defaults": lambda: entrant(device, runs[0])}
    return Contest(entrant(device, ours), error, tolerance, peers, peer_figures=("ms", "error"), seconds=SECONDS)


def likelihood(device: str, length: int) -> Contest:
    """A Matérn 5/2 kernel in a cube. The gradient is in the logs of three length scales and of two variances."""
    import torch

    source = Source(device)
    x = source.cube(length, 3)
    y = (6 * x).sin().sum(1) + 0.2 * source.normal(length)
    theta = torch.tensor([0.3, 0.4, 0.5, 1.0, 0.1], device=device).log().requires_grad_()

    def ours(x: Tensor = x, y: Tensor = y, **quadrature: int) -> tuple[Tensor, Tensor]:
        scales, signal, noise = theta.to(x.dtype).exp().split([3, 1, 1])
        z = x / scales
        kernel = signal * kf.matern(kf.Vi(z), kf.Vj(z), 2.5)
        nystrom = kf.nystrom(kernel, 1000)
        fit = y @ kernel.solve(y, noise, preconditioner=nystrom)
        twice = fit + kernel.logdet(noise, preconditioner=nystrom, **quadrature) + length * math.log(2 * math.pi)
        return _with_gradient(twice / 2, theta)

    def theirs(rank: int, tolerance: float, steps: int, probes: int) -> tuple[Tensor, Tensor]:
        keops.lazy_tensor()
        from gpytorch import distributions, kernels, settings

        scales, signal, noise = theta.exp().split([3, 1, 1])
        z, kernel = x / scales, kernels.keops.MaternKernel(2.5).to(device).requires_grad_(False)
        kernel.lengthscale = 1.0
        with (
            settings.max_preconditioner_size(rank),
            settings.cg_tolerance(tolerance),
            settings.max_lanczos_quadrature_iterations(steps),
            settings.num_trace_samples(probes),
        ):
            covariance = (kernel(z).evaluate_kernel() * signal).add_diagonal(noise)
            return _with_gradient(-distributions.MultivariateNormal(0 * y, covariance).log_prob(y), theta)

    right = functools.partial(ours, x.double(), y.double(), probes=64, seed=1)
    return _contest(device, ours, right, 2e-3, "GPyTorch", (functools.partial(theirs, *each) for each in _GPYTORCH))


def divergence(device: str, length: int, atol: float) -> Contest:
    """From a uniform cube to a skewed one. The gradient is in the first cloud's points."""
    source = Source(device)
    x, y = source.cube(length, 3).requires_grad_(), source.cube(length, 3) ** 2

    def ours(y: Tensor = y, atol: float = atol) -> tuple[Tensor, Tensor]:
        return _with_gradient(kf.sinkhorn_divergence(x, y, epsilon=2 * _BLUR**2, atol=atol), x)

    def theirs(scaling: float) -> tuple[Tensor, Tensor]:
        keops.lazy_tensor()
        from geomloss import SamplesLoss

        # At this size it chooses its multiscale backend. Its cost is half of ours.
        return _with_gradient(2 * SamplesLoss("sinkhorn", blur=_BLUR, scaling=scaling)(x, y), x)

    right = functools.partial(ours, y.double(), 1e-5)
    return _contest(device, ours, right, 3 * atol, "GeomLoss", (functools.partial(theirs, each) for each in _SCALINGS))


CASES = tuple(
    Case(
        f"solvers: {name}, N 1e5",
        {peer: 2},
        functools.partial(prepare, "cuda", 10**5, *rest),
        set_up=keops.build_launchers,
    )
    for name, peer, prepare, *rest in (
        ("marginal likelihood with its gradient", "GPyTorch", likelihood),
        ("Sinkhorn divergence with its gradient", "GeomLoss", divergence, 1e-3),
        ("Sinkhorn divergence at atol 0.03", "GeomLoss", divergence, 0.03),
    )
)
