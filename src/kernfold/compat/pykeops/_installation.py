"""What PyKeOps's root offers to check its installation."""

from __future__ import annotations

import pprint
from collections.abc import Callable

import numpy as np

import kernfold as kf
from kernfold._core.runtime.arrays import AnyArray, NumpyArray
from kernfold.compat.pykeops._generic import Genred


def _check_bindings(name: str, convert: Callable[[NumpyArray], AnyArray]) -> None:
    x, y = np.arange(15, dtype="float32").reshape(5, 3), np.arange(12, dtype="float32").reshape(4, 3) / 2
    found = Genred("SqDist(x, y)", ["x = Vi(3)", "y = Vj(3)"], axis=1)(convert(x), convert(y))
    if not np.allclose(found[:, 0].tolist(), expected := ((x[:, None] - y) ** 2).sum((1, 2))):
        raise kf.KernfoldError(f"A {name} sum gave {found}. Expected {expected}. Run `kernfold diagnostics --check`.")
    print(f"pyKeOps with {name} bindings is working!")


def test_numpy_bindings() -> None:
    """Compile and check one reduction of NumPy arrays, and say that it works."""
    _check_bindings("numpy", np.asarray)


def test_torch_bindings() -> None:
    """Compile and check one reduction of PyTorch tensors, and say that it works."""
    import torch

    _check_bindings("torch", torch.from_numpy)


def check_health() -> None:
    """Print `kf.diagnostics()`."""
    pprint.pprint(kf.diagnostics())
