"""The dense kernels with which PyKeOps programs check their results. They store the whole matrix."""

from __future__ import annotations

from typing import Any

import kernfold as kf
from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold.compat.pykeops import config


def _namespace(array: AnyArray) -> Any:
    return (framework_of(array) or NUMPY).namespace


def _chosen(forms: dict[str, Any], kernel: str) -> Any:
    if kernel not in forms:
        raise ValidationError(f"kernel is {kernel!r}. Expected one of {', '.join(forms)}.")
    return forms[kernel]()


def differences(x: AnyArray, y: AnyArray) -> AnyArray:
    """x[i] - y[j], as (D, M, N)."""
    return x.T[..., None] - y.T[:, None]


def squared_distances(x: AnyArray, y: AnyArray) -> Any:
    """(M, N)."""
    return sum((x[:, None, axis] - y[:, axis]) ** 2 for axis in range(x.shape[1]))


def _logarithm(x: AnyArray, y: AnyArray, s: Any, kernel: str) -> tuple[AnyArray, Any]:
    """A kernel's logarithm, and a function for the slope of that in the squared distance."""
    u, log1p = squared_distances(x, y) / s**2, _namespace(x).log1p
    forms = {
        "gaussian": lambda: (-u, lambda: -1),
        "laplacian": lambda: (-(u**0.5), lambda: -0.5 / u**0.5),
        "cauchy": lambda: (-log1p(u), lambda: -1 / (1 + u)),
        "inverse_multiquadric": lambda: (-log1p(u) / 2, lambda: -0.5 / (1 + u)),
    }
    value, slope = _chosen(forms, kernel)
    return value, lambda: slope() / s**2


def log_np_kernel(x: AnyArray, y: AnyArray, s: Any, kernel: str) -> AnyArray:
    """The logarithm of `np_kernel`."""
    return _logarithm(x, y, s, kernel)[0]


def np_kernel(x: AnyArray, y: AnyArray, s: Any, kernel: str) -> AnyArray:
    """The "gaussian", "laplacian", "cauchy" or "inverse_multiquadric" kernel of width s."""
    return _namespace(x).exp(log_np_kernel(x, y, s, kernel))


torch_kernel = np_kernel


def grad_np_kernel(x: AnyArray, y: AnyArray, s: Any, kernel: str) -> AnyArray:
    """The derivative of `np_kernel` in the squared distance."""
    value, slope = _logarithm(x, y, s, kernel)
    return _namespace(x).exp(value) * slope()


def chain_rules(q: AnyArray, ax: AnyArray, by: AnyArray, Aa: AnyArray, p: AnyArray) -> AnyArray:  # noqa: N803
    """The gradient in ax of Σ q · (K @ p), where `Aa` is what `grad_np_kernel` gives for K."""
    weights = 2 * Aa * (q @ p.T)
    return (differences(ax, by) * weights).sum(-1).T


def is_on_device(x: Any) -> bool:
    """Whether a tensor is on a GPU."""
    return bool(x.is_cuda)


def torchsolve(A: AnyArray, B: AnyArray) -> AnyArray:  # noqa: N803
    """X with A X = B."""
    return _namespace(A).linalg.solve(A, B)


def WarmUpGpu() -> None:  # noqa: N802
    """Open the GPU if there is one, so that a timing leaves that out."""
    if config.gpu_available:
        kf.sqdist(kf.Vi([[0.0]]), kf.Vj([[1.0]])).sum(over="j", backend="cuda")


def np_kernel_sphere(nalpha: AnyArray, nbeta: AnyArray, s: Any, kernel: str) -> AnyArray:
    """A kernel between unit vectors."""
    cosine, exp = nalpha @ nbeta.T, _namespace(nalpha).exp
    forms = {
        "linear": lambda: cosine,
        "binet": lambda: cosine**2,
        "gaussian_oriented": lambda: exp(2 * (cosine - 1) / s**2),
        "gaussian_unoriented": lambda: exp(2 * (cosine**2 - 1) / s**2),
    }
    return _chosen(forms, kernel)


def log_sum_exp(mat: AnyArray, axis: int = 0) -> AnyArray:
    xp = _namespace(mat)
    shift = xp.amax(mat, axis=axis, keepdims=True)
    return shift.squeeze(axis) + xp.log(xp.exp(mat - shift).sum(axis))
