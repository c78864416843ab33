"""Which framework an array belongs to. A library that nobody has imported is never imported here."""

from __future__ import annotations

import numpy as np

from kernfold._core.runtime.containers import is_instance
from kernfold._pairwise.frameworks.base import CUPY, NUMPY, PYOPENCL, Framework


def framework_of(value: object) -> Framework | None:
    if is_instance(value, "torch", "Tensor"):
        from kernfold._pairwise.frameworks.torch import TORCH

        return TORCH
    if isinstance(value, np.ndarray):
        return NUMPY
    if is_instance(value, "jax", "Array"):
        from kernfold._pairwise.frameworks.jax import JAX

        return JAX
    if is_instance(value, "cupy", "ndarray"):
        return CUPY
    return PYOPENCL if is_instance(value, "pyopencl.array", "Array") else None
