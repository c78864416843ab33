"""Which framework an array belongs to. A library that nobody has imported is never imported here."""

from __future__ import annotations

import sys

import numpy as np

from kernfold._frameworks.base import CUPY, NUMPY, PYOPENCL, Framework


def framework_of(value: object) -> Framework | None:
    if _is(value, "torch", "Tensor"):
        from kernfold._frameworks.torch import TORCH

        return TORCH
    if isinstance(value, np.ndarray):
        return NUMPY
    if _is(value, "jax", "Array"):
        from kernfold._frameworks.jax import JAX

        return JAX
    if _is(value, "cupy", "ndarray"):
        return CUPY
    return PYOPENCL if _is(value, "pyopencl.array", "Array") else None


def _is(value: object, module: str, name: str) -> bool:
    """A module that another thread is still importing may lack its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))
